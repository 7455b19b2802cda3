// The kernels' entry points, of which each instruction set has its own build.
#pragma once

// The headers in generic/ take the standard library from here: were it first read inside an
// instruction set's target region, the linker could hand those instructions to any caller.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <iterator>
#include <type_traits>
#include <vector>

#include "model.h"
#include "pool.h"
#include "prefetch.h"
#include "workspace.h"

// Sums stay in registers only if every loop over them is unrolled and every call inlined.
#define ALWAYS_INLINE inline __attribute__((always_inline, flatten))
#define UNROLLED _Pragma("GCC unroll 16")

namespace statecache {

// The shape of a state, with its layers and heads as one axis.
struct Stack {
    Index matrices, rows, columns;
};

struct QuantizedState {
    const std::int8_t* values;  // (matrices, rows, columns)
    const float* scales;        // (matrices, columns)
};

// Runs of matrices share a basis. Each matrix has a column for each of its first few vectors.
struct Bases {
    Index count;
    const float* vectors;       // (count, the matrices' columns, the same)
    const Index* first_column;  // of each matrix, and then the count of all columns
};

// Columns whose levels are kept as bit planes, the lowest bit first.
struct Columns {
    Index count, words;        // a plane is `words` words of `word_bits` bits
    const Index* first_plane;  // of each column, and then the count of all planes
};

struct StoredKeys {
    Stored keys;
    Index tokens;
};

// These three are as in plain.py.
constexpr Index word_bits = 16;
constexpr int steps_per_octave = 8, tried_steps[] = {0, 2, 5};

struct Kernels {
    const char* instruction_set;
    void (*forward)(const Model&, const Pass&, Workspace&, Pool&);
    void (*quantize)(Stack, const float* values, std::int8_t* ints, float* scales, Pool&);
    // `weights` is (states, matrices).
    void (*mix)(Stack, const float* weights, const std::vector<QuantizedState>&, float* sum, Pool&);
    // The same for float16 matrices of `size` values, given as their bits, with no scales.
    void (*mix_halves)(Index matrices, Index size, const float* weights,
                       const std::vector<const std::int16_t*>&, float* sum, Pool&);
    // A column has a value for each row of its matrix, and zeros up to a whole word.
    void (*to_columns)(Stack, Bases, const float* matrices, float* columns, Pool&);
    void (*add_columns)(Stack, Bases, const float* columns, float* matrices, Pool&);
    void (*to_planes)(Columns, const float* values, const float* spreads, std::uint8_t* planes,
                      std::int8_t* steps, Pool&);
    // `factors` is (states, columns), and `sum` (columns, words * word_bits).
    void (*mix_planes)(Columns, const float* factors, const std::vector<const std::uint8_t*>&,
                       float* sum, Pool&);
    // `cosines` and `sines` are (rows, columns / 2).
    void (*rotate)(Stack, const float* cosines, const float* sines, float* matrices, Pool&);
    // The stack is of `queries`. `weights` is (heads, queries, regions), and is not normalised.
    void (*attention_by_region)(Stack, const float* queries, const std::vector<StoredKeys>&,
                                const std::vector<Index>& owners, Index regions, float* weights,
                                Pool&);
};

extern const Kernels vnni_kernels, avx512_kernels, avx2_kernels, neon_kernels, portable_kernels;

// Those that this processor can run, fastest first.
inline std::vector<const Kernels*> usable_kernels() {
    std::vector<const Kernels*> usable;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512bw")) {
        if (__builtin_cpu_supports("avx512vnni")) usable.push_back(&vnni_kernels);
        usable.push_back(&avx512_kernels);
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        usable.push_back(&avx2_kernels);
    }
#elif defined(__aarch64__)
    usable.push_back(&neon_kernels);
#endif
    usable.push_back(&portable_kernels);
    return usable;
}

}  // namespace statecache
