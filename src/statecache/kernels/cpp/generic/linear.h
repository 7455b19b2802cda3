// Products with the packed weights, and the normalisation that prepares their input.
#pragma once

#include "tile.h"

namespace statecache {
namespace {

// One output's weights, which for the embedding are a token's vector.
inline void unpack_row(const Matrix& matrix, Index output, float* row) {
    Index panel = output / panel_width, lane = output % panel_width;
    if (matrix.floats) {
        const float* weights = matrix.floats + panel * matrix.inputs * panel_width + lane;
        for (Index k = 0; k < matrix.inputs; ++k) row[k] = weights[k * panel_width];
        return;
    }
    const std::int8_t* weights = matrix.ints + panel * matrix.lines() * cache_line + lane * 2;
    for (Index k = 0, strand_bytes = matrix.strand_bytes(); k < matrix.inputs; ++k) {
        Index line = k / line_inputs, pair = k % line_inputs / 2;
        Index start = line % strands * strand_bytes + line / strands * cache_line;
        float scale = matrix.output_scales[output] * matrix.input_scales[k];
        row[k] = scale * weights[start + pair * 2 * panel_width + k % 2];
    }
}

inline void rms_norm(const float* from, const float* gain, float eps, Index size, float* to) {
    Floats squares{};
    for_vectors(size, [&](Index i, Index count) {
        Floats values = load(from + i, count);
        squares = multiply_add(values, values, squares);
    });
    float factor = 1 / std::sqrt(sum_lanes(squares) / size + eps);
    for_vectors(size, [&](Index i, Index count) {
        store(to + i, load(from + i, count) * factor * load(gain + i, count), count);
    });
}

// Round a token's activations for an int8 matrix, and return their scale. With 16 bits, an
// outlier channel leaves enough precision for the others.
inline float round_activations(const Matrix& matrix, const float* row, std::int16_t* ints) {
    auto scaled = [&](Index i, Index count) {
        return load(row + i, count) * load(matrix.input_scales + i, count);
    };
    Floats largest{}, total{};
    for_vectors(matrix.inputs, [&](Index i, Index count) {
        Floats magnitudes = magnitude(scaled(i, count));
        largest = larger_magnitude(largest, magnitudes);
        total += magnitudes;
    });
    // Weights are at most 127, so no 32-bit sum overflows while the magnitudes total under 2^24.
    // A NaN reaches the scale through that total.
    float scale =
        std::max(sum_lanes(total) / (0x1p24f - matrix.inputs), largest_lane(largest) / 32767);
    float inverse = scale > 0 ? 1 / scale : 0;
    for_vectors(matrix.inputs, [&](Index i, Index count) {
        store_rounded(ints + i, scaled(i, count) * inverse, count);
    });
    return scale;
}

// Make a token's row of `operand` from the activations that fill(row) writes.
template <class Fill>
void set_operand(const Matrix& matrix, Operand& operand, Index token, Scratch& scratch, Fill fill) {
    if (matrix.floats) return fill(operand.floats[token]);
    fill(scratch.row.data);
    operand.scales[token] = round_activations(matrix, scratch.row.data, operand.ints[token]);
}

enum class Write { over, add };

ALWAYS_INLINE void put(float* to, Floats values, Write write) {
    store(to, write == Write::add ? values + load(to) : values);
}

// One tile reads a panel as fast as memory gives it. Several have time to fetch the next panel.
inline Prefetcher weights_ahead(const void* panel, Index bytes, Span tokens, Index steps_per_tile) {
    Index tiles = tiles_for(tokens.size());
    return {panel, tiles == 1 ? stream_lead / 2 : bytes, bytes, tiles * steps_per_tile};
}

inline void multiply_floats(const Matrix& matrix, Index panel, const Operand& operand, Span tokens,
                            Rows<float> out, Write write) {
    Index depth = matrix.inputs, size = depth * panel_width;
    const float* weights = matrix.floats + panel * size;
    Prefetcher ahead = weights_ahead(weights, size * sizeof(float), tokens, depth);
    for_tiles(tokens.size(), [&](Index offset, auto height) {
        Index first = tokens.first + offset;
        Rows<const float> activations = operand.floats.from(first);
        Tile<Floats, height> tile;
        for (Index k = 0; k < depth; ++k) {
            ahead();
            tile.add(activations, k, weights + k * panel_width);
        }
        tile.each([&](Index row, Index column, Floats sum) {
            put(out[first + row] + column, sum, write);
        });
    });
}

inline void multiply_ints(const Matrix& matrix, Index panel, const Operand& operand, Span tokens,
                          Rows<float> out, Write write) {
    Index size = matrix.lines() * cache_line, strand_bytes = matrix.strand_bytes();
    const std::int8_t* weights = matrix.ints + panel * size;
    const float* output_scales = matrix.output_scales + panel * panel_width;
    Prefetcher ahead = weights_ahead(weights, size, tokens, matrix.lines());
    for_tiles(tokens.size(), [&](Index offset, auto height) {
        Index first = tokens.first + offset;
        Rows<const std::int16_t> activations = operand.ints.from(first);
        Tile<Ints, height> tile;
        for (Index line = 0, k = 0; line < size; line += cache_line) {
            ahead(strands, strand_bytes);
            UNROLLED for (Index strand = 0; strand < strands; ++strand, k += line_inputs) {
                const std::int8_t* pairs = weights + strand * strand_bytes + line;
                tile.add(activations, k, pairs);
                tile.add(activations, k + 2, pairs + 2 * panel_width);
            }
        }
        tile.each([&](Index row, Index column, Ints sum) {
            Floats scales = load(output_scales + column) * operand.scales[first + row];
            put(out[first + row] + column, to_floats(sum) * scales, write);
        });
    });
}

// One panel of the product, for some tokens, into their rows of `out`.
inline void multiply(const Matrix& matrix, Index panel, const Operand& operand, Span tokens,
                     Rows<float> out, Write write = Write::over) {
    (matrix.floats ? multiply_floats : multiply_ints)(matrix, panel, operand, tokens, out, write);
}

}  // namespace
}  // namespace statecache
