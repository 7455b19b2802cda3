// Threads that share out the tasks of one loop after another.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "arrays.h"

namespace statecache {

// Each thread starts on a contiguous share of the tasks, which lets it prefetch, and then helps
// with the others'. A loop waits only for the threads that joined it, so one that has no core
// holds nobody up.
class Pool {
public:
    // The calling thread's pool of this size, the caller included. A forked child gets a new one.
    static Pool& of(int threads);

    explicit Pool(int threads);
    ~Pool();

    // Call task(index, thread) for every index below `count`, with subnormals flushed to zero.
    template <class Task>
    void run(Index count, const Task& task) {
        run(count, &task, [](const void* erased, Index index, int thread) {
            (*static_cast<const Task*>(erased))(index, thread);
        });
    }

private:
    using Call = void (*)(const void* task, Index index, int thread);

    struct alignas(cache_line) Share {
        std::atomic<Index> next{0};
        Index end = 0;
    };

    // Spins for a moment, as the next loop of a pass is microseconds away, and then sleeps.
    class Signal {
    public:
        template <class Condition>
        void wait_until(Condition holds);
        void notify();

    private:
        std::atomic<int> sleepers_{0};
        std::mutex mutex_;
        std::condition_variable woken_;
    };

    void run(Index count, const void* task, Call call);
    void serve(int thread);
    void take_tasks(int thread);
    void stop();

    std::vector<Share> shares_;
    std::vector<std::thread> workers_;
    // The loop in hand. It changes only while no loop is open and no worker has joined.
    const void* task_ = nullptr;
    Call call_ = nullptr;
    std::uint64_t loops_ = 0;
    alignas(cache_line) std::atomic<std::uint64_t> open_loop_{0};  // its number, or 0 for none
    std::atomic<bool> stopping_{false};
    alignas(cache_line) std::atomic<int> joined_{0};
    Signal opened_, left_;
};

}  // namespace statecache
