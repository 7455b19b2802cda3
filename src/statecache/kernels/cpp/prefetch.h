// Asking for memory before it is needed. The processor does so itself only within a page.
#pragma once

#include "arrays.h"

namespace statecache {

// How many bytes ahead to ask, in a loop that does little but wait on memory.
constexpr Index stream_lead = 1536;

// The address may lie beyond the array, so it is never formed as a pointer into it.
inline void prefetch(const void* start, Index bytes_on) {
    auto address = reinterpret_cast<std::uintptr_t>(start) + bytes_on;
    __builtin_prefetch(reinterpret_cast<const void*>(address), /*write=*/0, /*locality=*/2);
}

// The same for a line that will be written, and that another core may hold.
inline void claim(const void* start, Index bytes_on) {
    auto address = reinterpret_cast<std::uintptr_t>(start) + bytes_on;
#if defined(__x86_64__)
    asm volatile("prefetchw (%0)" : : "r"(address));  // older processors take it for a no-op
#else
    __builtin_prefetch(reinterpret_cast<const void*>(address), /*write=*/1);
#endif
}

// Spreads the fetching of `bytes` over `steps` calls, so that it overlaps their arithmetic.
class Prefetcher {
public:
    Prefetcher(const void* start, Index lead, Index bytes, Index steps)
        : start_(start), offset_(lead), step_(divide_up(bytes, steps)) {}

    // The same may be done in several `places`, each `stride` bytes after the last.
    void operator()(Index places = 1, Index stride = 0) {
#pragma GCC unroll 4
        for (Index place = 0; place < places; ++place) prefetch(start_, offset_ + place * stride);
        offset_ += step_;
    }

private:
    const void* start_;
    Index offset_, step_;
};

}  // namespace statecache
