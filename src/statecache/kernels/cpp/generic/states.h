// States to int8, and weighted sums of stored states. plain.py has the same in numpy.
#pragma once

#include "vector.h"

namespace statecache {
namespace {

inline void quantize_matrix(Stack shape, const float* values, std::int8_t* ints, float* scales) {
    Index columns = shape.columns;
    std::fill_n(scales, columns, 0.0f);
    for (Index row = 0; row < shape.rows; ++row) {
        for_vectors(columns, [&](Index i, Index count) {
            Floats magnitudes = magnitude(load(values + row * columns + i, count));
            store(scales + i, larger_magnitude(load(scales + i, count), magnitudes), count);
        });
    }
    for (Index i = 0; i < columns; ++i) scales[i] /= 127;
    for (Index row = 0; row < shape.rows; ++row) {
        for_vectors(columns, [&](Index i, Index count) {
            Floats ratio = load(values + row * columns + i, count) / load(scales + i, count);
            // Only a scale that is zero or not finite gives a ratio out of range.
            ratio = magnitude(ratio) < 127.5f ? ratio : Floats{};
            store_rounded(ints + row * columns + i, ratio, count);
        });
    }
}

void quantize(Stack shape, const float* values, std::int8_t* ints, float* scales, Pool& pool) {
    Index size = shape.rows * shape.columns;
    pool.run(shape.matrices, [&](Index i, int) {
        quantize_matrix(shape, values + i * size, ints + i * size, scales + i * shape.columns);
    });
}

// One matrix of a state, and its weight.
struct Term {
    const std::int8_t* values;
    const float* scales;
    float weight;
};

constexpr Index terms_at_once = 6;  // so that the sum is loaded and stored less often

template <Index Count>
void add_terms(Stack shape, const Term* given, bool is_first, float* sum) {
    Term terms[Count];  // a copy, which the stores cannot alias
    UNROLLED for (Index k = 0; k < Count; ++k) terms[k] = given[k];
    for (Index row = 0; row < shape.rows; ++row) {
        Index first = row * shape.columns;
        for (Index i = first; i < first + shape.columns; i += cache_line) {
            UNROLLED for (const Term& term : terms) prefetch(term.values, i + stream_lead);
        }
        for_vectors(shape.columns, [&](Index column, Index count) {
            Floats total = is_first ? Floats{} : load(sum + first + column, count);
            UNROLLED for (const Term& term : terms) {
                Floats factors = load(term.scales + column, count) * term.weight;
                total = multiply_add(factors, load(term.values + first + column, count), total);
            }
            store(sum + first + column, total, count);
        });
    }
}

void mix(Stack shape, const float* weights, const std::vector<QuantizedState>& states, float* sums,
         Pool& pool) {
    Index size = shape.rows * shape.columns, total = states.size();
    pool.run(shape.matrices, [&](Index i, int) {
        float* sum = sums + i * size;
        bool is_first = true;
        for (Index k = 0; k < total;) {
            Term terms[terms_at_once];
            Index count = 0;
            for (; k < total && count < terms_at_once; ++k) {
                float weight = weights[k * shape.matrices + i];
                if (weight == 0) continue;
                terms[count++] = {states[k].values + i * size, states[k].scales + i * shape.columns,
                                  weight};
            }
            if (count == 0) break;
            with_constant<terms_at_once>(
                count, [&](auto constant) { add_terms<constant>(shape, terms, is_first, sum); });
            is_first = false;
        }
        if (is_first) std::fill_n(sum, size, 0.0f);
    });
}

void mix_halves(Index matrices, Index size, const float* weights,
                const std::vector<const std::int16_t*>& states, float* sums, Pool& pool) {
    pool.run(matrices, [&](Index matrix, int) {
        float* sum = sums + matrix * size;
        std::fill_n(sum, size, 0.0f);
        for (std::size_t k = 0; k < states.size(); ++k) {
            const std::int16_t* halves = states[k] + matrix * size;
            Floats weight = repeat(weights[k * matrices + matrix]);
            for_vectors(size, [&](Index i, Index count) {
                Floats values = load_halves(halves + i, count);
                store(sum + i, multiply_add(weight, values, load(sum + i, count)), count);
            });
        }
    });
}

}  // namespace
}  // namespace statecache
