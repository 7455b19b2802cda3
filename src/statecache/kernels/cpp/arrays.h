// Sizes, views and buffers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

namespace statecache {

using Index = std::ptrdiff_t;

constexpr Index cache_line = 64;

constexpr Index divide_up(Index size, Index unit) { return (size + unit - 1) / unit; }
constexpr Index round_up(Index size, Index unit) { return divide_up(size, unit) * unit; }

// The rows from `first` up to `end`.
struct Span {
    Index first, end;

    Index size() const { return end - first; }
};

// A view of a row-major matrix.
template <class T>
struct Rows {
    T* data;
    Index stride;

    T* operator[](Index row) const { return data + row * stride; }
    Rows from(Index row, Index column = 0) const { return {data + row * stride + column, stride}; }
    operator Rows<const T>() const { return {data, stride}; }
};

// A zeroed matrix that starts on a cache line. Its pages cost nothing until they are touched.
template <class T>
class Buffer : public Rows<T> {
public:
    Buffer(Index rows, Index stride)
        : Rows<T>{nullptr, stride},
          memory_(std::calloc(rows * stride * sizeof(T) + cache_line, 1), std::free) {
        if (!memory_) throw std::bad_alloc();
        auto address = reinterpret_cast<std::uintptr_t>(memory_.get());
        this->data = reinterpret_cast<T*>(address + -address % cache_line);
    }

    // Rows an odd number of cache lines apart, so that a column spreads over all the cache's sets.
    static Buffer staggered(Index rows, Index columns) {
        constexpr Index per_line = cache_line / sizeof(T);
        return {rows, (divide_up(columns, per_line) | 1) * per_line};
    }

private:
    std::unique_ptr<void, void (*)(void*)> memory_;
};

}  // namespace statecache
