// The kernels for 64-bit Arm. portable.cpp describes the primitives.
#if defined(__aarch64__)

#include <arm_neon.h>

#include "kernels.h"

namespace statecache {
namespace {

constexpr Index lanes = 4;
constexpr Index tile_rows = 5;

using Floats = float32x4_t;
using Ints = int32x4_t;
using Pairs = int16x8_t;  // the lanes' first factors, then their second

inline int32x2_t repeat_four_bytes(const void* from) {
    std::int32_t bytes;
    std::memcpy(&bytes, from, sizeof bytes);
    return vdup_n_s32(bytes);
}

inline Floats multiply_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }

inline Ints load_bytes(const std::int8_t* from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(repeat_four_bytes(from)))));
}

inline Pairs load_pairs(const std::int8_t* from) {
    return vmovl_s8(vtbl1_s8(vld1_s8(from), int8x8_t{0, 2, 4, 6, 1, 3, 5, 7}));
}

inline void add_dots(const Pairs (&pairs)[4], const std::int16_t* other, Ints (&sums)[4]) {
    int16x4_t both = vreinterpret_s16_s32(repeat_four_bytes(other));
    UNROLLED for (Index v = 0; v < 4; ++v) {
        sums[v] = vmlal_lane_s16(sums[v], vget_low_s16(pairs[v]), both, 0);
        sums[v] = vmlal_high_lane_s16(sums[v], pairs[v], both, 1);
    }
}

inline void store_narrowed(std::int16_t* to, Ints values) { vst1_s16(to, vmovn_s32(values)); }

inline void store_narrowed(std::int8_t* to, Ints values) {
    int16x4_t words = vmovn_s32(values);
    int8x8_t bytes = vmovn_s16(vcombine_s16(words, words));
    std::memcpy(to, &bytes, lanes);
}

inline void transpose(Floats (&rows)[lanes]) {
    float32x4x2_t even = vzipq_f32(rows[0], rows[2]), odd = vzipq_f32(rows[1], rows[3]);
    for (Index half = 0; half < 2; ++half) {
        rows[2 * half] = vzip1q_f32(even.val[half], odd.val[half]);
        rows[2 * half + 1] = vzip2q_f32(even.val[half], odd.val[half]);
    }
}

}  // namespace
}  // namespace statecache

#include "generic/all.h"

const statecache::Kernels statecache::neon_kernels = all_kernels("neon");

#endif
