// The kernels for any processor. This file also says what an instruction set must define.
#include "kernels.h"

namespace statecache {
namespace {

constexpr Index lanes = 4;
constexpr Index tile_rows = 2;  // how many rows of a panel the registers hold

using Floats = float __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(16)));

// Two adjacent int8 weights for each lane. As floats their products with 16-bit numbers are still
// exact, and many processors have no fast vector product of 32-bit integers.
struct Pairs {
    Floats first, second;
};

inline Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }

inline Ints load_bytes(const std::int8_t* from) { return Ints{from[0], from[1], from[2], from[3]}; }

inline Pairs load_pairs(const std::int8_t* from) {
    static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
    std::int16_t __attribute__((vector_size(8))) words;
    std::memcpy(&words, from, sizeof words);
    Ints both = __builtin_convertvector(words, Ints);
    return {__builtin_convertvector(((both & 0xff) ^ 0x80) - 0x80, Floats),
            __builtin_convertvector(both >> 8, Floats)};
}

// For each lane of a panel, add its pair's dot product with the two numbers at `other`.
inline void add_dots(const Pairs (&pairs)[4], const std::int16_t* other, Ints (&sums)[4]) {
    UNROLLED for (Index v = 0; v < 4; ++v) {
        Floats dots = pairs[v].first * float(other[0]) + pairs[v].second * float(other[1]);
        sums[v] += __builtin_convertvector(dots, Ints);
    }
}

// The values fit the narrower type.
template <class Narrow>
inline void store_narrowed(Narrow* to, Ints values) {
    for (Index lane = 0; lane < lanes; ++lane) to[lane] = static_cast<Narrow>(values[lane]);
}

inline void transpose(Floats (&rows)[lanes]) {
    auto [a, b, c, d] = rows;
    for (Index lane = 0; lane < lanes; ++lane)
        rows[lane] = Floats{a[lane], b[lane], c[lane], d[lane]};
}

}  // namespace
}  // namespace statecache

#include "generic/all.h"

const statecache::Kernels statecache::portable_kernels = all_kernels("portable");
