// The buffers of a pass, allocated once for a model.
#pragma once

#include <algorithm>
#include <vector>

#include "model.h"

namespace statecache {

constexpr Index pass_tokens = 128;  // the most that one pass reads
constexpr Index block_tokens = 32;  // the scan advances the state by this many at a time
constexpr Index pass_blocks = divide_up(pass_tokens, block_tokens);
// Attention takes at most this many queries at a time, across this many keys at a time.
constexpr Index block_queries = 48, block_keys = 64;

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

// The most inputs of a layer's last product.
inline Index widest_inner(const Config& config) {
    return std::max({config.mamba2.d_inner(), config.attention.d_inner(), config.d_mlp});
}

struct AttentionScratch {
    Buffer<float> queries, outputs;  // (block_queries, head_dim)
    Buffer<float> keys, values;      // (block_keys, head_dim)
    Buffer<float> keys_transposed;   // (head_dim, block_keys)
    Buffer<float> scores;            // (block_queries, block_keys)

    explicit AttentionScratch(Index head_dim)
        : queries(Buffer<float>::staggered(block_queries, head_dim)),
          outputs(Buffer<float>::staggered(block_queries, head_dim)),
          keys(Buffer<float>::staggered(block_keys, head_dim)),
          values(Buffer<float>::staggered(block_keys, head_dim)),
          keys_transposed(Buffer<float>::staggered(head_dim, block_keys)),
          scores(Buffer<float>::staggered(block_queries, block_keys)) {}
};

// What one thread needs for the task in hand.
struct Scratch {
    Buffer<float> row;    // one token's activations
    Buffer<float> panel;  // (d_conv - 1 + tokens, panel_width): one panel's outputs
    Buffer<float> gates;  // (tokens, panel_width): those of a second panel
    Buffer<float> state;  // (panels of head_dim * d_state, panel_width): one head's, transposed
    AttentionScratch attention;

    explicit Scratch(const Config& config)
        : row(1, std::max(config.d_model, widest_inner(config))),
          panel(config.mamba2.d_conv - 1 + pass_tokens, panel_width),
          gates(pass_tokens, panel_width),
          state(panels_for(config.mamba2.head_dim) * config.mamba2.d_state, panel_width),
          attention(config.attention.head_dim) {}
};

// A token a row, with room for whole panels.
inline Buffer<float> by_token(Index columns) {
    return Buffer<float>::staggered(pass_tokens, columns);
}

struct Mamba2Space {
    Buffer<float> xBC, z, y;  // y has whole panels for each head
    // A head a row: each token's step size, and its decay exp(dt·A).
    Buffer<float> dt, decay;
    // For each group and block, what its heads share.
    Buffer<float> B_transposed;  // (d_state, block_tokens)
    Buffer<float> C_dot_B;       // (block_tokens, block_tokens)

    explicit Mamba2Space(const Mamba2Sizes& sizes)
        // The panel that ends an odd head may reach beyond the last channel.
        : xBC(by_token(sizes.channels() + panel_width)),
          z(by_token(sizes.d_inner())),
          y(by_token(sizes.heads * sizes.padded_head_dim())),
          dt(Buffer<float>::staggered(sizes.heads, pass_tokens)),
          decay(Buffer<float>::staggered(sizes.heads, pass_tokens)),
          B_transposed(sizes.groups * pass_blocks * sizes.d_state, block_tokens),
          C_dot_B(sizes.groups * pass_blocks * block_tokens, block_tokens) {}
};

struct Workspace {
    Buffer<float> residual;
    Buffer<float> projected;       // queries, keys and values
    Buffer<float> cosines, sines;  // of the angles by which the first two are turned
    Buffer<float> inner;           // what attention or an MLP gives its last product
    Mamba2Space mamba2;
    Operand hidden, gated;  // the inputs of an in_proj (and the head) and of an out_proj
    std::vector<Scratch> scratch;

    Workspace(const Config& config, int threads)
        : residual(by_token(config.d_model)),
          projected(by_token(config.attention.projected())),
          cosines(by_token(config.attention.head_dim / 2)),
          sines(by_token(config.attention.head_dim / 2)),
          inner(by_token(widest_inner(config))),
          mamba2(config.mamba2),
          hidden(config.d_model),
          gated(widest_inner(config)) {
        for (int thread = 0; thread < threads; ++thread) scratch.emplace_back(config);
    }
};

}  // namespace statecache
