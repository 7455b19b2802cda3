// The forward pass: a few parallel loops for each layer.
#pragma once

#include "linear.h"
#include "scan.h"

namespace statecache {
namespace {

// Up to this many, stepping is quicker than turning the state round for the scan's products.
constexpr Index stepped_tokens = 10;

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

class Forward {
public:
    Forward(const Model& model, const Pass& pass, Workspace& space, Pool& pool)
        : model_(model),
          config_(model.config),
          pass_(pass),
          space_(space),
          pool_(pool),
          all_{0, pass.length} {}

    void run() {
        Span with_logits{pass_.length - pass_.last, pass_.length};
        Span with_output{std::min(with_logits.first, pass_.length - 1), pass_.length};
        for_tokens(all_, [&](Index t, Scratch&) {
            unpack_row(model_.embedding, pass_.tokens[t], space_.residual[t]);
        });
        for (Index layer = 0; layer < config_.layers; ++layer) {
            // Every token shapes the last layer's state, but few need its output.
            Span wanted = layer + 1 < config_.layers ? all_ : with_output;
            const Layer& weights = model_.layers[layer];
            normalise(weights.norm, weights.in_proj, all_);
            project_in(layer, wanted);
            recur(layer, wanted);
            project_out(weights, wanted);
        }
        std::copy_n(space_.residual[pass_.length - 1], config_.d_model, pass_.summary);
        if (with_logits.size() > 0) write_logits(with_logits);
    }

private:
    template <class Task>
    void parallel(Index count, Task task) {
        pool_.run(count, [&](Index index, int thread) { task(index, space_.scratch[thread]); });
    }

    template <class Task>
    void for_tokens(Span tokens, Task task) {
        parallel(tokens.size(),
                 [&](Index i, Scratch& scratch) { task(tokens.first + i, scratch); });
    }

    // From the residual to the input of `next`.
    void normalise(const float* gain, const Matrix& next, Span tokens) {
        for_tokens(tokens, [&](Index t, Scratch& scratch) {
            set_operand(next, space_.hidden, t, scratch, [&](float* row) {
                rms_norm(space_.residual[t], gain, config_.norm_eps, config_.d_model, row);
            });
        });
    }

    // Each panel of in_proj goes on to its next stage while it is still in the cache.
    void project_in(Index layer, Span wanted) {
        const Matrix& in_proj = model_.layers[layer].in_proj;
        Index first_dt = panels_for(config_.channels());
        Index first_z = first_dt + panels_for(config_.heads);
        parallel(first_z + panels_for(config_.d_inner()), [&](Index panel, Scratch& scratch) {
            if (panel < first_dt) {
                multiply(in_proj, panel, space_.hidden, all_,
                         scratch.panel.from(config_.d_conv - 1));
                convolve(layer, panel, scratch.panel);
            } else if (panel < first_z) {
                multiply(in_proj, panel, space_.hidden, all_, scratch.panel);
                discretise(layer, panel - first_dt, scratch.panel);
            } else {
                Rows<float> z = space_.z.from(0, (panel - first_z) * panel_width);
                multiply(in_proj, panel, space_.hidden, wanted, z);
            }
        });
    }

    // The causal convolution and its SiLU. `inputs` has room for the tail before the tokens.
    void convolve(Index layer, Index panel, Rows<float> inputs) {
        Index taps = config_.d_conv, tail = taps - 1, length = pass_.length;
        Index channel = panel * panel_width,
              width = std::min(panel_width, config_.channels() - channel);
        Index tails = (layer * config_.channels() + channel) * tail;
        transpose({pass_.before.conv + tails, tail}, inputs, width, tail);

        transpose(inputs.from(length), {pass_.after.conv + tails, tail}, tail, width);

        Rows<const float> weights{model_.layers[layer].conv + channel * (taps + 1), panel_width};
        for (Index t = 0; t < length; ++t) {
            Tile<Floats, 1> tile;
            tile.each(
                [&](Index, Index column, Floats& sum) { sum = load(weights[taps] + column); });
            for (Index tap = 0; tap < taps; ++tap) {
                tile.each([&](Index, Index column, Floats& sum) {
                    sum = multiply_add(load(weights[tap] + column), load(inputs[t + tap] + column),
                                       sum);
                });
            }
            tile.write(inputs.from(t));  // which no later token reads
        }
        // A loop of its own, or the chain of dependent steps is too long to overlap with the next.
        Rows<float> out = space_.xBC.from(0, channel);
        for (Index t = 0; t < length; ++t) {
            prefetch(out[t], 8 * out.stride * sizeof(float));  // each row is a cache miss
            UNROLLED for (Index column = 0; column < panel_width; column += lanes) {
                store(out[t] + column, silu(load(inputs[t] + column)));
            }
        }
    }

    // From a panel of in_proj's outputs to its heads' step sizes and decays.
    void discretise(Index layer, Index panel, Rows<const float> inputs) {
        const Layer& weights = model_.layers[layer];
        Index first = panel * panel_width, end = std::min(first + panel_width, config_.heads);
        for (Index head = first; head < end; ++head) {
            double elapsed = 0;
            for (Index t = 0; t < pass_.length; ++t) {
                float dt = softplus(inputs[t][head - first] + weights.dt_bias[head]);
                dt = std::min(std::max(dt, config_.dt_min), config_.dt_max);
                space_.dt[head][t] = dt;
                space_.decay[head][t] = std::exp(dt * weights.A[head]);
                elapsed += dt;
            }
            pass_.log_decay[layer * config_.heads + head] += float(elapsed * weights.A[head]);
        }
    }

    void recur(Index layer, Span wanted) {
        Index length = pass_.length, blocks = divide_up(length, block_tokens);
        if (length > stepped_tokens) {
            parallel(config_.groups * blocks, [&](Index i, Scratch&) {
                prepare_block(group(i / blocks), i % blocks, length);
            });
        }
        parallel(config_.heads, [&](Index i, Scratch& scratch) {
            Group shared = group(i / (config_.heads / config_.groups));
            if (length <= stepped_tokens) return step(shared, head(layer, i), length);
            scan(shared, head(layer, i), length, wanted.first, scratch);
        });
    }

    Group group(Index index) const {
        return {config_.d_state, space_.xBC.from(0, config_.B_channel(index)),
                space_.xBC.from(0, config_.C_channel(index)),
                space_.B_transposed.from(index * pass_blocks * config_.d_state),
                space_.C_dot_B.from(index * pass_blocks * block_tokens)};
    }

    Head head(Index layer, Index index) const {
        Index channel = index * config_.head_dim;
        Index state = (layer * config_.d_inner() + channel) * config_.d_state;
        return {config_.head_dim,
                space_.xBC.from(0, channel),
                space_.dt[index],
                space_.decay[index],
                model_.layers[layer].D[index],
                pass_.before.ssm + state,
                pass_.after.ssm + state,
                space_.y.from(0, index * config_.padded_head_dim())};
    }

    void gate(Index token, float* row) const {
        Index head_dim = config_.head_dim;
        const float *y = space_.y[token], *z = space_.z[token];
        for (Index head = 0; head < config_.heads; ++head) {
            for_vectors(head_dim, [&](Index p, Index count) {
                store(row + p, load(y + p, count) * silu(load(z + p, count)), count);
            });
            y += config_.padded_head_dim(), z += head_dim, row += head_dim;
        }
    }

    // Gate, normalise each group, and add the projection to the residual.
    void project_out(const Layer& weights, Span tokens) {
        Index d_inner = config_.d_inner(), per_group = d_inner / config_.groups;
        for_tokens(tokens, [&](Index t, Scratch& scratch) {
            set_operand(weights.out_proj, space_.gated, t, scratch, [&](float* row) {
                gate(t, row);
                for (Index i = 0; i < d_inner; i += per_group) {
                    rms_norm(row + i, weights.gate_norm + i, config_.norm_eps, per_group, row + i);
                }
            });
        });
        parallel(panels_for(config_.d_model), [&](Index panel, Scratch&) {
            Rows<float> residual = space_.residual.from(0, panel * panel_width);
            multiply(weights.out_proj, panel, space_.gated, tokens, residual, Write::add);
        });
    }

    void write_logits(Span tokens) {
        Index vocab_size = config_.vocab_size;
        normalise(model_.final_norm, model_.head, tokens);
        parallel(panels_for(vocab_size), [&](Index panel, Scratch& scratch) {
            multiply(model_.head, panel, space_.hidden, tokens, scratch.panel);
            Index first = panel * panel_width, width = std::min(panel_width, vocab_size - first);
            for (Index i = 0; i < tokens.size(); ++i) {
                std::copy_n(scratch.panel[tokens.first + i], width,
                            pass_.logits + i * vocab_size + first);
            }
        });
    }

    const Model& model_;
    const Config& config_;
    const Pass& pass_;
    Workspace& space_;
    Pool& pool_;
    const Span all_;
};

void forward(const Model& model, const Pass& pass, Workspace& space, Pool& pool) {
    Forward(model, pass, space, pool).run();
}

}  // namespace
}  // namespace statecache
