// A Mamba-2's weights, as engine/native/packing.py lays them out, and the arguments of a pass.
#pragma once

#include <vector>

#include "arrays.h"

namespace statecache {

// Every product yields this many adjacent outputs at a time, whatever the instruction set.
constexpr Index panel_width = 16;

constexpr Index panels_for(Index outputs) { return divide_up(outputs, panel_width); }

// One core reads memory faster from several places than from one. So an int8 panel's cache lines,
// which hold four inputs each, are dealt out in turn among this many distant strands.
constexpr Index strands = 4;
constexpr Index line_inputs = cache_line / panel_width;

struct Config {
    Index d_model, layers, heads, head_dim, d_state, vocab_size, groups, d_conv;
    float norm_eps, dt_min, dt_max;

    Index d_inner() const { return heads * head_dim; }
    Index channels() const { return d_inner() + 2 * groups * d_state; }
    Index padded_head_dim() const { return round_up(head_dim, panel_width); }
    // Where a group's B and C start among the channels, which x leads.
    Index B_channel(Index group) const { return d_inner() + group * d_state; }
    Index C_channel(Index group) const { return B_channel(groups + group); }
};

// A linear map, cut into panels of `panel_width` outputs and padded with zeros. It is either
// `floats`, or output_scales[i] * ints[i, k] * input_scales[k].
struct Matrix {
    Index inputs = 0, panels = 0;
    const float* floats = nullptr;         // (panels, inputs, panel_width)
    const std::int8_t* ints = nullptr;     // (strands, panels, lines, 2, panel_width, 2)
    const float* output_scales = nullptr;  // (panels, panel_width)
    const float* input_scales = nullptr;   // (inputs)

    Index lines() const { return divide_up(inputs, strands * line_inputs); }
    Index strand_bytes() const { return panels * lines() * cache_line; }
};

struct Layer {
    const float* norm;             // (d_model)
    Matrix in_proj;                // xBC, dt and z, each starting a panel
    const float* conv;             // (panels, d_conv + 1, panel_width): the taps, then the bias
    const float *dt_bias, *A, *D;  // (heads)
    const float* gate_norm;        // (d_inner)
    Matrix out_proj;
};

struct Model {
    Config config;
    Matrix embedding;
    std::vector<Layer> layers;
    const float* final_norm;  // (d_model)
    Matrix head;
};

template <class T>
struct Memory {
    T* ssm;   // (layers, heads, head_dim, d_state)
    T* conv;  // (layers, channels, d_conv - 1)
};

// One pass over the next tokens of one sequence.
struct Pass {
    const std::int64_t* tokens;
    Index length;
    Memory<const float> before;
    Memory<float> after;  // may be `before`
    float* log_decay;     // (layers, heads), added to
    float* logits;        // (last, vocab_size), of the last tokens
    Index last;
    float* summary;  // (d_model): the last token's residual after the final block
};

}  // namespace statecache
