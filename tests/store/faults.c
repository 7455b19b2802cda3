// Preloaded into a command, this makes its nth change to the store fail, SQLite's own included.
//
//     FAULT_FOLDER  only calls on files below it count
//     FAULT_AT      n
//     FAULT_KIND    `kill`; `term`; or `full`, from which call on the disk has no room
//     FAULT_WRITES  if set, writes count as well as syncs, renames, links and deletions
//     FAULT_MARK    a folder that is made when the fault strikes
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static atomic_long calls;

static int strikes(const char* path, int is_write, int needs_room) {
    const char* folder = getenv("FAULT_FOLDER");
    if (!folder || strncmp(path, folder, strlen(folder))) return 0;
    long at = atol(getenv("FAULT_AT"));
    int counts = !is_write || getenv("FAULT_WRITES");
    if (counts && ++calls == at) {
        mkdir(getenv("FAULT_MARK"), 0700);
        if (!strcmp(getenv("FAULT_KIND"), "kill")) raise(SIGKILL);
        if (!strcmp(getenv("FAULT_KIND"), "term")) raise(SIGTERM);
    }
    if (calls < at || !needs_room || strcmp(getenv("FAULT_KIND"), "full")) return 0;
    errno = ENOSPC;
    return 1;
}

static int strikes_open(int descriptor, int is_write) {
    char link[32], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && strikes(path, is_write, 1);
}

#define UNLESS(fails, name, ...) \
    return (fails) ? -1 : ((typeof(&name))dlsym(RTLD_NEXT, #name))(__VA_ARGS__)

ssize_t write(int to, const void* data, size_t size) {
    UNLESS(strikes_open(to, 1), write, to, data, size);
}

ssize_t pwrite64(int to, const void* data, size_t size, off64_t at) {
    UNLESS(strikes_open(to, 1), pwrite64, to, data, size, at);
}

int fsync(int file) { UNLESS(strikes_open(file, 0), fsync, file); }
int fdatasync(int file) { UNLESS(strikes_open(file, 0), fdatasync, file); }
int rename(const char* from, const char* to) { UNLESS(strikes(to, 0, 1), rename, from, to); }
int link(const char* from, const char* to) { UNLESS(strikes(to, 0, 1), link, from, to); }

// Deleting its journal is how SQLite commits.
int unlink(const char* path) { UNLESS(strikes(path, 0, 0), unlink, path); }
