// States as columns in a shared basis, and columns as bit planes. plain.py has the same in numpy.
#pragma once

#include "tile.h"

namespace statecache {
namespace {

static_assert(word_bits % panel_width == 0);

// Call body(matrix, basis, rank, first_column) for each matrix that has columns.
template <class Body>
void for_matrices(Stack shape, Bases bases, Pool& pool, Body body) {
    pool.run(shape.matrices, [&](Index i, int) {
        Index first = bases.first_column[i], rank = bases.first_column[i + 1] - first;
        Index group = i * bases.count / shape.matrices;
        Rows<const float> all{bases.vectors, shape.columns};
        if (rank) body(i, all.from(group * shape.columns), rank, first);
    });
}

void to_columns(Stack shape, Bases bases, const float* matrices, float* columns, Pool& pool) {
    Index width = round_up(shape.rows, word_bits), depth = shape.columns;
    for_matrices(shape, bases, pool, [&](Index i, auto basis, Index rank, Index first) {
        Buffer<float> turned(depth, width);
        transpose({matrices + i * shape.rows * depth, depth}, turned, shape.rows, depth);
        Rows<float> out{columns + first * width, width};
        for (Index panel = 0; panel < width; panel += panel_width) {
            for_tiles(rank, [&](Index row, auto height) {
                Tile<Floats, height> tile;
                tile.add_product(basis.from(row), turned.from(0, panel), depth);
                tile.write(out.from(row, panel));
            });
        }
    });
}

void add_columns(Stack shape, Bases bases, const float* columns, float* matrices, Pool& pool) {
    Index width = round_up(shape.rows, word_bits);
    for_matrices(shape, bases, pool, [&](Index i, auto basis, Index rank, Index first) {
        auto turned = Buffer<float>::staggered(shape.rows, rank);
        transpose({columns + first * width, width}, turned, rank, shape.rows);
        Buffer<float> strip(rank, panel_width);  // of the basis, whose last panel may be short
        Rows<float> out{matrices + i * shape.rows * shape.columns, shape.columns};
        for (Index panel = 0; panel < shape.columns; panel += panel_width) {
            Index count = std::min(panel_width, shape.columns - panel);
            for (Index k = 0; k < rank; ++k) {
                for_vectors(count, [&](Index at, Index some) {
                    store(strip[k] + at, load(basis[k] + panel + at, some));
                });
            }
            for_tiles(shape.rows, [&](Index top, auto height) {
                Tile<Floats, height> tile;
                tile.add_product(turned.from(top), strip, rank);
                tile.each([&](Index row, Index at, Floats sum) {
                    float* to = out[top + row] + panel + at;
                    if (at < count) store(to, load(to, count - at) + sum, count - at);
                });
            });
        }
    });
}

// Call body(column, bits) for each, with `bits` as a compile-time constant.
template <class Body>
void for_columns(Columns columns, Pool& pool, Body body) {
    constexpr Index per_task = 64;
    pool.run(divide_up(columns.count, per_task), [&](Index task, int) {
        for (Index i = task * per_task; i < std::min((task + 1) * per_task, columns.count); ++i) {
            with_constant<8>(columns.first_plane[i + 1] - columns.first_plane[i],
                             [&](auto bits) { body(i, bits); });
        }
    });
}

// Call body(first, levels, errors) for each vector of a column. Errors are in steps.
template <Index Bits, class Body>
ALWAYS_INLINE void for_levels(const float* column, Index width, float size, Body body) {
    constexpr float top = (1 << Bits) - 1;
    for (Index first = 0; first < width; first += lanes) {
        Floats exact = multiply_add(load(column + first), repeat(1 / size), repeat(top / 2));
        Floats inside = exact > 0.0f ? exact : Floats{};
        inside = inside < top ? inside : repeat(top);
        Floats levels = to_floats(Ints(inside + rounder) & 0xff);
        body(first, levels, exact - levels);
    }
}

inline float step_size(int step, float spread) {
    return spread * std::exp2(float(step) / steps_per_octave);
}

template <Index Bits>
int best_step(const float* column, Index width, float spread) {
    Floats peaks = repeat(1e-30f);
    for (Index i = 0; i < width; i += lanes) {
        peaks = larger_magnitude(peaks, magnitude(load(column + i)));
    }
    float clipping_nothing = largest_lane(peaks) / (spread * (1 << Bits) / 2);
    float widest = std::ceil(steps_per_octave * std::log2(clipping_nothing));
    int best = 0;
    float least = INFINITY;
    for (int less : tried_steps) {
        int step = std::fmin(std::fmax(widest - less, -128.0f), 127.0f);
        Floats squares{};
        for_levels<Bits>(column, width, step_size(step, spread),
                         [&](Index, Floats, Floats errors) { squares += errors * errors; });
        float error = sum_lanes(squares) * step_size(2 * step, 1);
        if (error < least) least = error, best = step;
    }
    return best;
}

void to_planes(Columns columns, const float* values, const float* spreads, std::uint8_t* planes,
               std::int8_t* steps, Pool& pool) {
    Index width = columns.words * word_bits;
    for_columns(columns, pool, [&](Index i, auto depth) {
        constexpr Index bits = depth;  // or GCC cannot unroll the loop over them
        const float* column = values + i * width;
        steps[i] = best_step<bits>(column, width, spreads[i]);
        Rows<std::uint8_t> out{planes + columns.first_plane[i] * width / 8, width / 8};
        for (Index first = 0; first < width; first += word_bits) {
            std::int8_t centred[word_bits];
            for_levels<bits>(column + first, word_bits, step_size(steps[i], spreads[i]),
                             [&](Index at, Floats levels, Floats) {
                                 store_rounded(centred + at, levels - 128.0f, lanes);
                             });
            for (Index at = 0; at < word_bits; at += 8) {
                constexpr std::uint64_t lowest = 0x0101010101010101, gather = 0x0102040810204080;
                std::uint64_t eight;
                std::memcpy(&eight, centred + at, sizeof eight);
                eight ^= lowest << 7;
                UNROLLED for (Index bit = 0; bit < bits; ++bit) {
                    out[bit][(first + at) / 8] = (eight >> bit & lowest) * gather >> 56;
                }
            }
        }
    });
}

// Add to one column the levels of one state, less the middle level, times `factor`.
template <Index Bits>
ALWAYS_INLINE void add_levels(const std::uint8_t* planes, Index words, float factor, float* sum) {
    Ints lane_bits;
    UNROLLED for (Index lane = 0; lane < lanes; ++lane) lane_bits[lane] = 1 << lane;
    for (Index first = 0; first < words * word_bits; first += lanes) {
        Floats levels = repeat(((1 << Bits) - 1) / -2.0f);
        UNROLLED for (Index bit = 0; bit < Bits; ++bit) {
            std::uint16_t word;
            std::memcpy(&word, planes + 2 * (bit * words + first / word_bits), sizeof word);
            Ints is_set = (lane_bits & (word >> first % word_bits)) != 0;
            levels = is_set ? levels + float(1 << bit) : levels;
        }
        store(sum + first, multiply_add(repeat(factor), levels, load(sum + first)));
    }
}

void mix_planes(Columns columns, const float* factors,
                const std::vector<const std::uint8_t*>& states, float* sums, Pool& pool) {
    Index width = columns.words * word_bits;
    for_columns(columns, pool, [&](Index i, auto bits) {
        std::fill_n(sums + i * width, width, 0.0f);
        for (std::size_t k = 0; k < states.size(); ++k) {
            add_levels<bits>(states[k] + columns.first_plane[i] * width / 8, columns.words,
                             factors[k * columns.count + i], sums + i * width);
        }
    });
}

}  // namespace
}  // namespace statecache
