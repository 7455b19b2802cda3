// The buffers of a pass, allocated once for a model.
#pragma once

#include <algorithm>
#include <vector>

#include "model.h"

namespace statecache {

constexpr Index pass_tokens = 128;  // the most that one pass reads
constexpr Index block_tokens = 32;  // the scan advances the state by this many at a time
constexpr Index pass_blocks = divide_up(pass_tokens, block_tokens);

// The input of a product, a token a row: `floats`, or scales[t] * ints[t, k] for an int8 matrix.
struct Operand {
    Buffer<float> floats;
    Buffer<std::int16_t> ints;  // whole cache lines, which cover a matrix's padded inputs
    std::vector<float> scales;

    explicit Operand(Index inputs)
        : floats(Buffer<float>::staggered(pass_tokens, inputs)),
          ints(Buffer<std::int16_t>::staggered(pass_tokens, inputs)),
          scales(pass_tokens) {}
};

// What one thread needs for the task in hand.
struct Scratch {
    Buffer<float> row;    // one token's activations
    Buffer<float> panel;  // (d_conv - 1 + tokens, panel_width): one panel's outputs
    Buffer<float> state;  // (panels of head_dim * d_state, panel_width): one head's, transposed

    explicit Scratch(const Config& config)
        : row(1, std::max(config.d_model, config.d_inner())),
          panel(config.d_conv - 1 + pass_tokens, panel_width),
          state(panels_for(config.head_dim) * config.d_state, panel_width) {}
};

struct Workspace {
    // A token a row, with room for whole panels; in y, for those of each head.
    Buffer<float> residual, xBC, z, y;
    // A head a row: each token's step size, and its decay exp(dt·A).
    Buffer<float> dt, decay;
    // For each group and block, what its heads share.
    Buffer<float> B_transposed;  // (d_state, block_tokens)
    Buffer<float> C_dot_B;       // (block_tokens, block_tokens)
    Operand hidden, gated;       // the inputs of in_proj (and the head) and of out_proj
    std::vector<Scratch> scratch;

    Workspace(const Config& config, int threads)
        : residual(Buffer<float>::staggered(pass_tokens, config.d_model)),
          // The panel that ends an odd head may reach beyond the last channel.
          xBC(Buffer<float>::staggered(pass_tokens, config.channels() + panel_width)),
          z(Buffer<float>::staggered(pass_tokens, config.d_inner())),
          y(Buffer<float>::staggered(pass_tokens, config.heads * config.padded_head_dim())),
          dt(Buffer<float>::staggered(config.heads, pass_tokens)),
          decay(Buffer<float>::staggered(config.heads, pass_tokens)),
          B_transposed(config.groups * pass_blocks * config.d_state, block_tokens),
          C_dot_B(config.groups * pass_blocks * block_tokens, block_tokens),
          hidden(config.d_model),
          gated(config.d_inner()) {
        for (int thread = 0; thread < threads; ++thread) scratch.emplace_back(config);
    }
};

}  // namespace statecache
