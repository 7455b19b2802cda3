#include "pool.h"

#include <unistd.h>

#include <chrono>
#include <map>
#include <stdexcept>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace statecache {
namespace {

constexpr auto spin_time = std::chrono::microseconds(200);
constexpr int spins_per_yield = 64;

#if defined(__x86_64__)
constexpr std::uint64_t flush_bits = 0x8040;  // flush to zero; denormals are zero
std::uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr std::uint64_t flush_bits = 1 << 24;
std::uint64_t float_mode() {
    std::uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
void set_float_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void relax() { asm volatile("yield"); }
#else
constexpr std::uint64_t flush_bits = 0;
std::uint64_t float_mode() { return 0; }
void set_float_mode(std::uint64_t) {}
void relax() {}
#endif

// A decaying state passes through the subnormals, on which some processors are far slower.
class FlushSubnormals {
public:
    FlushSubnormals() { set_float_mode(saved_ | flush_bits); }
    ~FlushSubnormals() { set_float_mode(saved_); }

private:
    std::uint64_t saved_ = float_mode();
};

struct Pools {
    pid_t process = getpid();
    std::map<int, std::unique_ptr<Pool>> by_size;

    // A fork copies a pool but not its threads, so the copy can be neither used nor destroyed.
    void abandon_if_forked() {
        if (process == getpid()) return;
        for (auto& [size, pool] : by_size) static_cast<void>(pool.release());
        process = getpid();
    }

    ~Pools() { abandon_if_forked(); }
};

}  // namespace

template <class Condition>
void Pool::Signal::wait_until(Condition holds) {
    using Clock = std::chrono::steady_clock;
    if (holds()) return;
    for (auto deadline = Clock::now() + spin_time; Clock::now() < deadline;) {
        for (int spin = 0; spin < spins_per_yield; ++spin) {
            if (holds()) return;
            relax();
        }
        std::this_thread::yield();  // the thread that is waited for may need this core
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    woken_.wait(lock, holds);
    --sleepers_;
}

void Pool::Signal::notify() {
    if (sleepers_ == 0) return;
    { std::lock_guard lock(mutex_); }  // no sleeper is now between its check and its sleep
    woken_.notify_all();
}

Pool& Pool::of(int threads) {
    if (threads < 1) throw std::invalid_argument("threads must be at least 1");
    thread_local Pools pools;
    pools.abandon_if_forked();
    auto& pool = pools.by_size[threads];
    if (!pool) pool = std::make_unique<Pool>(threads);
    return *pool;
}

Pool::Pool(int threads) : shares_(threads) {
    try {
        for (int thread = 1; thread < threads; ++thread) {
            workers_.emplace_back([this, thread] { serve(thread); });
        }
    } catch (...) {
        stop();
        throw;
    }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
    stopping_ = true;
    opened_.notify();
    for (auto& worker : workers_) worker.join();
}

void Pool::run(Index count, const void* task, Call call) {
    FlushSubnormals flushing;
    if (count <= 1 || workers_.empty()) {
        for (Index index = 0; index < count; ++index) call(task, index, 0);
        return;
    }
    Index threads = shares_.size();
    for (Index thread = 0; thread < threads; ++thread) {
        shares_[thread].next.store(count * thread / threads, std::memory_order_relaxed);
        shares_[thread].end = count * (thread + 1) / threads;
    }
    task_ = task;
    call_ = call;
    open_loop_ = ++loops_;
    opened_.notify();
    take_tasks(0);
    open_loop_ = 0;
    left_.wait_until([&] { return joined_ == 0; });
}

void Pool::serve(int thread) {
    FlushSubnormals flushing;
    for (std::uint64_t loop = 0, served = 0;; served = loop) {
        opened_.wait_until([&] { return (loop = open_loop_) > served || stopping_; });
        if (stopping_) return;
        // Join, then look again: either `run` sees this thread, or this thread sees the loop shut.
        ++joined_;
        if (open_loop_ == loop) take_tasks(thread);
        if (--joined_ == 0) left_.notify();
    }
}

void Pool::take_tasks(int thread) {
    for (std::size_t offset = 0; offset < shares_.size(); ++offset) {
        Share& share = shares_[(thread + offset) % shares_.size()];
        for (Index index;
             (index = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) {
            call_(task_, index, thread);
        }
    }
}

}  // namespace statecache
