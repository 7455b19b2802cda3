// Work on stored keys outside a pass. plain.py has the same in numpy.
#pragma once

#include "attend.h"

namespace statecache {
namespace {

void rotate(Stack shape, const float* cosines, const float* sines, float* matrices, Pool& pool) {
    Index half = shape.columns / 2;
    pool.run(shape.matrices, [&](Index i, int) {
        for (Index row = 0; row < shape.rows; ++row) {
            float* vector = matrices + (i * shape.rows + row) * shape.columns;
            rotate_head(vector, cosines + row * half, sines + row * half, half, vector);
        }
    });
}

// One head's keys in all the segments, with their scales.
inline void unpack_keys(const std::vector<StoredKeys>& segments, Index head, Index head_dim,
                        Rows<float> to) {
    Buffer<float> scales(1, head_dim);
    for (const StoredKeys& segment : segments) {
        StoredHead keys(segment.keys, head, segment.tokens, head_dim);
        keys.copy_scales(scales.data);
        keys.visit(0, [&](auto from) {
            for (Index t = 0; t < segment.tokens; ++t) {
                for_vectors(head_dim, [&](Index i, Index some) {
                    Floats key = load_stored(from[t] + i, some) * load(scales.data + i, some);
                    store(to[t] + i, key, some);
                });
            }
        });
        to = to.from(segment.tokens);
    }
}

// For a vector of queries, add each token's exp(score - the highest score) to its owner's row.
inline void add_weights(Rows<const float> scores, const std::vector<Index>& owners,
                        Rows<float> sums) {
    Index tokens = owners.size();
    Floats peaks = load(scores[0]);
    for (Index t = 1; t < tokens; ++t) peaks = larger(load(scores[t]), peaks);
    for (Index t = 0; t < tokens; ++t) {
        store(sums[owners[t]], load(sums[owners[t]]) + exp(load(scores[t]) - peaks));
    }
}

// The queries lie along the lanes, so that no key is transposed and no sum crosses a vector.
void attention_by_region(Stack shape, const float* queries, const std::vector<StoredKeys>& segments,
                         const std::vector<Index>& owners, Index regions, float* weights,
                         Pool& pool) {
    Index head_dim = shape.columns, tokens = owners.size();
    Index width = round_up(shape.rows, panel_width);
    pool.run(shape.matrices, [&](Index head, int) {
        Buffer<float> turned(head_dim, width), keys(tokens, head_dim);
        Buffer<float> scores(tokens, panel_width), sums(regions, width);
        transpose({queries + head * shape.rows * head_dim, head_dim}, turned, shape.rows, head_dim);
        unpack_keys(segments, head, head_dim, keys);
        for (Index panel = 0; panel < width; panel += panel_width) {
            for_tiles(tokens, [&](Index first, auto height) {
                Tile<Floats, height> tile;
                tile.add_product(keys.from(first), turned.from(0, panel), head_dim);
                tile.write(scores.from(first));
            });
            for (Index i = 0; i < panel_width; i += lanes) {
                add_weights(scores.from(0, i), owners, sums.from(0, panel + i));
            }
        }
        transpose(sums, {weights + head * shape.rows * regions, regions}, regions, shape.rows);
    });
}

}  // namespace
}  // namespace statecache
