// Attention of a few queries to any number of keys, a block at a time, with a running softmax
// (Milakov and Gimelshein, 2018). Stored keys and values are read where they lie, as their codec
// left them, so joining chunks copies nothing.
#pragma once

#include "tile.h"

namespace statecache {
namespace {

// One head's part of a run's keys or values.
class StoredHead {
public:
    // `index` counts the heads of all layers, each with room for `capacity` tokens.
    StoredHead(const Stored& stored, Index index, Index capacity, Index head_dim)
        : stored_(stored),
          start_(index * capacity * head_dim),
          head_dim_(head_dim),
          scales_(stored.scales ? stored.scales + index * head_dim : nullptr) {}

    void unpack(Index first, Index count, Rows<float> to) const {
        switch (stored_.type) {
            case Stored::float32:
                return unpack_as<float>(first, count, to);
            case Stored::float16:
                return unpack_as<std::int16_t>(first, count, to);
            case Stored::int8:
                return unpack_as<std::int8_t>(first, count, to);
        }
    }

private:
    template <class T>
    void unpack_as(Index first, Index count, Rows<float> to) const {
        const Index head_dim = head_dim_, row_bytes = head_dim * sizeof(T);
        const T* row = static_cast<const T*>(stored_.values) + start_ + first * head_dim;
        const float* scales = scales_;  // these copies cannot alias the stores
        for (Index t = 0; t < count; ++t, row += head_dim) {
            for (Index byte = 0; byte < row_bytes; byte += cache_line) {
                prefetch(row, block_keys * row_bytes + byte);
            }
            for_vectors(head_dim, [&](Index i, Index some) {
                Floats values;
                if constexpr (std::is_same_v<T, std::int16_t>) {
                    values = load_halves(row + i, some);
                } else {
                    values = load(row + i, some);
                }
                store(to[t] + i, scales ? values * load(scales + i, some) : values, some);
            });
        }
    }

    const Stored& stored_;
    Index start_, head_dim_;
    const float* scales_;
};

// The queries are the first `rows` of scratch.queries.
class Attending {
public:
    Attending(AttentionScratch& scratch, Index rows, Index head_dim)
        : scratch_(scratch), rows_(rows), head_dim_(head_dim) {
        for (Index row = 0; row < rows; ++row) {
            peaks_[row] = lowest, totals_[row] = Floats{};
            std::fill_n(scratch.outputs[row], round_up(head_dim, panel_width), 0.0f);
        }
    }

    // A row sees the first seen(row) of the `tokens`. `biases`, one for each, may be null.
    template <class Seen>
    void add(const StoredHead& keys, const StoredHead& values, Index tokens, float bias,
             const float* biases, Seen seen) {
        for (Index first = 0; first < tokens; first += block_keys) {
            Index count = std::min(block_keys, tokens - first);
            keys.unpack(first, count, scratch_.keys);
            values.unpack(first, count, scratch_.values);
            score(count);
            for (Index row = 0; row < rows_; ++row) {
                for (Index key = 0; biases && key < count; ++key) {
                    scratch_.scores[row][key] += biases[first + key];
                }
                weigh(row, count, std::min(count, seen(row) - first), bias);
            }
            gather(count);
        }
    }

    void write(Index row, float* to) const {
        float inverse = 1 / sum_lanes(totals_[row]);
        for_vectors(head_dim_, [&](Index i, Index some) {
            store(to + i, load(scratch_.outputs[row] + i, some) * inverse, some);
        });
    }

private:
    static constexpr float lowest = -1e30f;

    void score(Index count) {
        transpose(scratch_.keys, scratch_.keys_transposed, round_up(count, lanes), head_dim_);
        for_tiles(rows_, [&](Index row, auto height) {
            for (Index key = 0; key < count; key += panel_width) {
                Tile<Floats, height> tile;
                tile.add_product(scratch_.queries.from(row), scratch_.keys_transposed.from(0, key),
                                 head_dim_);
                tile.write(scratch_.scores.from(row, key));
            }
        });
    }

    // From a row's scores to its weights, relative to the highest score so far.
    void weigh(Index row, Index count, Index seen, float bias) {
        float* scores = scratch_.scores[row];
        auto if_seen = [&](Index key, Floats values, float otherwise) {
            return lane_numbers() < float(seen - key) ? values : repeat(otherwise);
        };
        Floats highest = repeat(lowest);
        for (Index key = 0; key < seen; key += lanes) {
            Floats own = if_seen(key, load(scores + key), lowest);
            highest = own > highest ? own : highest;
        }
        if (float peak = largest_lane(highest) + bias; peak > peaks_[row]) {
            Floats faded = exp(repeat(peaks_[row] - peak));
            peaks_[row] = peak, totals_[row] *= faded;
            float* outputs = scratch_.outputs[row];
            for (Index i = 0; i < head_dim_; i += lanes) store(outputs + i, load(outputs + i) * faded);
        }
        Floats offset = repeat(bias - peaks_[row]), total = totals_[row];
        for (Index key = 0; key < count; key += lanes) {
            Floats weights = if_seen(key, exp(load(scores + key) + offset), 0);
            store(scores + key, weights);
            total += weights;
        }
        totals_[row] = total;
    }

    void gather(Index count) {
        for_tiles(rows_, [&](Index first, auto height) {
            for (Index i = 0; i < head_dim_; i += panel_width) {
                Rows<float> outputs = scratch_.outputs.from(first, i);
                Tile<Floats, height> tile;
                tile.each(
                    [&](Index row, Index column, Floats& sum) { sum = load(outputs[row] + column); });
                tile.add_product(scratch_.scores.from(first), scratch_.values.from(0, i), count);
                tile.write(outputs);
            }
        });
    }

    AttentionScratch& scratch_;
    const Index rows_, head_dim_;
    float peaks_[block_queries];
    Floats totals_[block_queries];  // of the weights, lane by lane
};

}  // namespace
}  // namespace statecache
