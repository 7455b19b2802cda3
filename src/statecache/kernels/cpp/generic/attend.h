// Attention of a few queries to any number of keys, a block at a time, with a running softmax
// (Milakov and Gimelshein, 2018). Stored keys and values are read where they lie, as their codec
// left them, so joining chunks copies nothing. A query's result does not depend on the others.
#pragma once

#include "tile.h"

namespace statecache {
namespace {

// Rotary positions: channel i turns with channel half + i. `to` may be `from`.
inline void rotate_head(const float* from, const float* cosines, const float* sines, Index half,
                        float* to) {
    for_vectors(half, [&](Index i, Index some) {
        Floats cos = load(cosines + i, some), sin = load(sines + i, some);
        Floats x = load(from + i, some), y = load(from + half + i, some);
        store(to + i, x * cos - y * sin, some);
        store(to + half + i, y * cos + x * sin, some);
    });
}

// One head's part of a run's keys or values.
class StoredHead {
public:
    // `index` counts the heads of all layers, each with room for `capacity` tokens.
    StoredHead(const Stored& stored, Index index, Index capacity, Index head_dim)
        : stored_(stored), index_(index), capacity_(capacity), head_dim_(head_dim) {}

    void copy_scales(float* to) const {
        if (stored_.scales) std::copy_n(stored_.scales + index_ * head_dim_, head_dim_, to);
        if (!stored_.scales) std::fill_n(to, head_dim_, 1.0f);
    }

    // Call body(rows) with the tokens from `first` on, in their own type and without their scales.
    template <class Body>
    void visit(Index first, Body body) const {
        switch (stored_.type) {
            case Stored::float32:
                return body(rows<float>(first));
            case Stored::float16:
                return body(rows<std::int16_t>(first));
            case Stored::int8:
                return body(rows<std::int8_t>(first));
        }
    }

private:
    template <class T>
    Rows<const T> rows(Index first) const {
        Rows<const T> all{static_cast<const T*>(stored_.values), head_dim_};
        return all.from(index_ * capacity_ + first);
    }

    const Stored& stored_;
    Index index_, capacity_, head_dim_;
};

template <class T>
ALWAYS_INLINE Floats load_stored(const T* from, Index count) {
    if constexpr (std::is_same_v<T, std::int16_t>) {
        return load_halves(from, count);
    } else {
        return load(from, count);
    }
}

// Call finish(row, column, sum) for each vector of the product of (rows, depth) and (depth,
// columns), and maybe for the rest of the last strip. It fetches `lead` bytes ahead of `right`.
template <class T, class Finish>
void product(Rows<const float> left, Rows<const T> right, Index rows, Index depth, Index columns,
             Index lead, Finish finish) {
    for_tiles(rows, [&](Index first, auto height) {
        // A low tile is wider, or it would wait for its few sums.
        constexpr Index width = 2 * height <= tile_rows ? strip_width : panel_width;
        for (Index start = 0; start < columns; start += width) {
            Tile<Floats, height, width> tile;
            for (Index k = 0; k < depth; ++k) {
                prefetch(right[k] + start, lead);
                tile.add(left.from(first), k, right[k] + start);
            }
            tile.each([&](Index row, Index column, Floats sum) {
                finish(first + row, start + column, sum);
            });
        }
    });
}

// The queries are the first `rows` of scratch.queries.
class Attending {
public:
    Attending(AttentionScratch& scratch, Index rows, Index head_dim)
        : scratch_(scratch), rows_(rows), head_dim_(head_dim) {
        for (Index row = 0; row < rows; ++row) {
            peaks_[row] = lowest;
            std::fill_n(scratch.outputs[row], round_up(head_dim, strip_width), 0.0f);
        }
    }

    // A row sees the first seen(row) of the `tokens`. `biases`, one for each, may be null.
    template <class Seen>
    void add(const StoredHead& keys, const StoredHead& values, Index tokens, float bias,
             const float* biases, Seen seen) {
        keys.copy_scales(scratch_.key_scales.data);
        values.copy_scales(scratch_.value_scales.data);
        for (Index first = 0; first < tokens; first += block_keys) {
            Index count = std::min(block_keys, tokens - first);
            keys.visit(first, [&](auto stored) { score(stored, count); });
            for (Index row = 0; row < rows_; ++row) {
                float* scores = scratch_.scores[row];
                for_vectors(biases ? count : 0, [&](Index i, Index some) {
                    store(scores + i, load(scores + i) + load(biases + first + i, some));
                });
                Index visible = std::clamp(seen(row) - first, Index{0}, count);
                float peak = std::max(peaks_[row], mask(scores, count, visible) + bias);
                fades_[row] = peaks_[row] - peak, peaks_[row] = peak;
            }
            for_vectors(rows_, [&](Index i, Index) { store(fades_ + i, exp(load(fades_ + i))); });
            for (Index row = 0; row < rows_; ++row) weigh(row, count, bias - peaks_[row]);
            values.visit(first, [&](auto stored) { gather(stored, count); });
        }
    }

    void write(Index row, float* to) const {
        float inverse = 1 / totals_[row].sum();
        for_vectors(head_dim_, [&](Index i, Index some) {
            store(to + i, load(scratch_.outputs[row] + i, some) * inverse, some);
        });
    }

private:
    static constexpr float lowest = -1e30f;

    template <class T>
    void score(Rows<const T> keys, Index count) {
        for (Index first = 0; first < count; first += strip_width) {
            Index some = std::min(strip_width, count - first);
            transpose_strip(keys.from(first), some);
            Rows<float> scores = scratch_.scores.from(0, first);
            product<float>(
                scratch_.queries, scratch_.keys, rows_, head_dim_, some, 0,
                [=](Index row, Index key, Floats sum) { store(scores[row] + key, sum); });
        }
    }

    template <class T>
    void transpose_strip(Rows<const T> keys, Index count) {
        Rows<float> to = scratch_.keys;
        const float* scales = scratch_.key_scales.data;
        for (Index key = 0; key < count; key += lanes) {
            const T* rows[lanes];
            UNROLLED for (Index j = 0; j < lanes; ++j)
                rows[j] = keys[std::min(key + j, count - 1)];
            for_vectors(head_dim_, [&](Index i, Index some) {
                Floats square[lanes];
                UNROLLED for (Index j = 0; j < lanes; ++j) {
                    if (j * lanes * sizeof(T) % cache_line == 0) {
                        prefetch(keys[key] + (i + j) * lanes, block_keys * keys.stride * sizeof(T));
                    }
                    square[j] = load_stored(rows[j] + i, some) * load(scales + i);
                }
                transpose(square);
                UNROLLED for (Index j = 0; j < lanes; ++j)
                    store(to[i + j] + key, square[j]);
            });
        }
    }

    // Hide all but the first `visible` of a row's scores, and return the highest.
    static float mask(float* scores, Index count, Index visible) {
        Index end = round_up(count, strip_width);
        for (Index key = visible / lanes * lanes; key < end; key += lanes) {
            Floats hidden = repeat(-INFINITY), own = load(scores + key);
            store(scores + key, lane_numbers() < float(visible - key) ? own : hidden);
        }
        Partials highest;
        UNROLLED for (Index i = 0; i < panel_width; i += lanes)
            highest.at(i) = repeat(lowest);
        for (Index key = 0; key < end; key += panel_width) {
            UNROLLED for (Index i = 0; i < panel_width; i += lanes) {
                highest.at(i) = larger(load(scores + key + i), highest.at(i));
            }
        }
        return highest.largest();
    }

    // From a row's scores to its weights, relative to the highest score so far.
    void weigh(Index row, Index count, float offset) {
        float* scores = scratch_.scores[row];
        Partials sums;
        for (Index key = 0; key < count; key += strip_width) {
            Floats weights[strip_width / lanes];
            UNROLLED for (Index i = 0; i < strip_width; i += lanes) {
                weights[i / lanes] = load(scores + key + i) + offset;
            }
            exp_each(weights);
            UNROLLED for (Index i = 0; i < strip_width; i += lanes) {
                store(scores + key + i, weights[i / lanes]);
                sums.at(i) += weights[i / lanes];
            }
        }
        UNROLLED for (Index i = 0; i < panel_width; i += lanes) {
            totals_[row].at(i) = totals_[row].at(i) * fades_[row] + sums.at(i);
        }
    }

    template <class T>
    void gather(Rows<const T> values, Index count) {
        Index lead = block_keys * values.stride * sizeof(T);
        if constexpr (!std::is_same_v<T, std::int16_t>) {
            if (head_dim_ % strip_width == 0) return gather_in_place(values, count, lead);
        }
        for (Index t = 0; t < count; ++t) {
            for_vectors(head_dim_, [&](Index i, Index some) {
                prefetch(values[t] + i, lead);
                store(scratch_.values[t] + i, load_stored(values[t] + i, some));
            });
        }
        gather_in_place<float>(scratch_.values, count, 0);
    }

    template <class T>
    void gather_in_place(Rows<const T> values, Index count, Index lead) {
        Rows<float> outputs = scratch_.outputs;
        const float* scales = scratch_.value_scales.data;
        auto add = [=, fades = fades_](Index row, Index i, Floats sum) {
            Floats before = load(outputs[row] + i) * fades[row];
            store(outputs[row] + i, multiply_add(sum, load(scales + i), before));
        };
        product(scratch_.scores, values, rows_, count, head_dim_, lead, add);
    }

    AttentionScratch& scratch_;
    const Index rows_, head_dim_;
    float peaks_[block_queries];
    float fades_[block_queries]{};    // of the outputs so far, as the last block raised the peak
    Partials totals_[block_queries];  // of the weights
};

}  // namespace
}  // namespace statecache
