// The core of every matrix product: a few rows of one panel, summed in registers.
#pragma once

#include "vector.h"

namespace statecache {
namespace {

constexpr Index panel_vectors = panel_width / lanes;

// Asks for memory a little at every step of a product, so that it arrives during the arithmetic.
struct Prefetcher {
    std::uintptr_t address = 0;  // not a pointer, as it may run past the end of an array
    Index step = 0;

    Prefetcher() = default;
    Prefetcher(const void* start, Index bytes, Index steps)
        : address(reinterpret_cast<std::uintptr_t>(start)), step(divide_up(bytes, steps)) {}

    ALWAYS_INLINE void operator()() {
        __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
        address += step;
    }
};

// Each lane sums its terms in order, so a result does not depend on how rows fall into tiles.
template <class Vector, Index Height>
struct Tile {
    Vector sums[Height][panel_vectors] = {};

    // Call body(row, column, sum) for each vector.
    template <class Body>
    ALWAYS_INLINE __attribute__((flatten)) void each(Body body) {
        UNROLLED for (Index row = 0; row < Height; ++row) {
            UNROLLED for (Index v = 0; v < panel_vectors; ++v) body(row, v * lanes, sums[row][v]);
        }
    }

    // Add the product of column k of `left` and a row of a panel.
    ALWAYS_INLINE void add(Rows<const float> left, Index k, const float* right) {
        Floats factors[panel_vectors];
        UNROLLED for (Index v = 0; v < panel_vectors; ++v) factors[v] = load(right + v * lanes);
        add_outer(factors, [&](Index row) { return repeat(left[row][k]); });
    }

    // The same for columns k and k + 1, with a panel's two rows interleaved.
    ALWAYS_INLINE void add(Rows<const std::int16_t> left, Index k, const std::int8_t* right) {
        Pairs factors[panel_vectors];
        UNROLLED for (Index v = 0; v < panel_vectors; ++v) factors[v] =
            load_pairs(right + 2 * v * lanes);
        add_outer(factors, [&](Index row) { return repeat_pair(left[row] + k); });
    }

    // Add the product of (Height, depth) and (depth, panel_width).
    ALWAYS_INLINE void add_product(Rows<const float> left, Rows<const float> right, Index depth) {
        _Pragma("GCC unroll 2") for (Index k = 0; k < depth; ++k) add(left, k, right[k]);
    }

private:
    template <class Factor, class Repeated>
    ALWAYS_INLINE __attribute__((flatten)) void add_outer(const Factor (&factors)[panel_vectors],
                                                          Repeated of_row) {
        UNROLLED for (Index row = 0; row < Height; ++row) {
            Factor same = of_row(row);
            UNROLLED for (Index v = 0; v < panel_vectors; ++v) {
                sums[row][v] = multiply_add(factors[v], same, sums[row][v]);
            }
        }
    }
};

constexpr Index tiles_for(Index rows) { return divide_up(rows, tile_rows); }

// Call body(first_row, height) for tiles of nearly equal height, since a low one is inefficient.
template <class Body>
ALWAYS_INLINE void for_tiles(Index rows, Body body) {
    Index tiles = tiles_for(rows), low = rows / tiles, taller = rows % tiles;
    for (Index tile = 0, first = 0; tile < tiles; ++tile) {
        Index height = low + (tile < taller);
        with_constant<tile_rows>(height, [&](auto constant) { body(first, constant); });
        first += height;
    }
}

}  // namespace
}  // namespace statecache
