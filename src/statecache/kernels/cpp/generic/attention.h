// An attention layer's part in a pass.
#pragma once

#include "attend.h"
#include "stage.h"

namespace statecache {
namespace {

class AttentionStage : Stage {
public:
    // `layer` counts those of this kind.
    AttentionStage(const Stage& stage, const AttentionWeights& weights, Index layer)
        : Stage(stage), sizes_(config_.attention), weights_(weights), layer_(layer) {}

    // Leaves the heads' outputs in `inner`, for out_proj.
    void run(const float* norm, Span wanted) {
        normalise(norm, weights_.in_proj, all_);
        parallel(weights_.in_proj.panels, [&](Index panel, Scratch&) {
            Rows<float> out = space_.projected.from(0, panel * panel_width);
            multiply(weights_.in_proj, panel, space_.hidden, all_, out);
        });
        for_tokens(all_, [&](Index t, Scratch&) {
            finish_projection(space_.projected[t]);
            remember(t);
        });
        for (const Sequence& sequence : sequences_) {
            // The queries of one key head are numbered by token, and within that by head.
            Index first = std::max(wanted.first, sequence.rows.first) * group();
            Index count = sequence.rows.end * group() - first;
            // Heads may see very different numbers of keys, so threads share each of them.
            Index threads = space_.scratch.size(), heads = sizes_.kv_heads;
            Index blocks = std::max(divide_up(count, block_queries),
                                    std::min(threads, count / (2 * tile_rows)));
            parallel(blocks * heads, [&](Index i, Scratch& scratch) {
                Index block = i / heads;
                Span queries{first + count * block / blocks, first + count * (block + 1) / blocks};
                attend(sequence, i % heads, queries, scratch.attention);
            });
        }
    }

private:
    Index group() const { return sizes_.heads / sizes_.kv_heads; }

    void finish_projection(float* row) const {
        if (const float* bias = weights_.bias) {
            for_vectors(sizes_.projected(), [&](Index i, Index some) {
                store(row + i, load(row + i, some) + load(bias + i, some), some);
            });
        }
        if (const float* gains = weights_.head_norms) {
            Index head_dim = sizes_.head_dim;
            for (Index i = 0; i < (sizes_.heads + sizes_.kv_heads) * head_dim; i += head_dim) {
                rms_norm(row + i, gains + i, config_.norm_eps, head_dim, row + i);
            }
        }
    }

    void rotate(Index t, const float* from, float* to) const {
        rotate_head(from, space_.cosines[t], space_.sines[t], sizes_.head_dim / 2, to);
    }

    void remember(Index t) const {
        const OpenRun& own = owner(t).own;
        Index head_dim = sizes_.head_dim, kv_heads = sizes_.kv_heads;
        Index slot = own.tokens + t - owner(t).rows.first;
        const float* keys = space_.projected[t] + sizes_.d_inner();
        for (Index head = 0; head < kv_heads; ++head) {
            Index place = ((layer_ * kv_heads + head) * own.capacity + slot) * head_dim;
            rotate(t, keys + head * head_dim, own.keys + place);
            std::copy_n(keys + (kv_heads + head) * head_dim, head_dim, own.values + place);
        }
        if (Rows<float> queries = owner(t).queries; queries.data) {
            float* to = queries[t - owner(t).rows.first] + layer_ * sizes_.d_inner();
            std::copy_n(space_.projected[t], sizes_.d_inner(), to);
        }
    }

    void attend(const Sequence& sequence, Index kv_head, Span queries,
                AttentionScratch& scratch) const {
        Index head_dim = sizes_.head_dim, index = layer_ * sizes_.kv_heads + kv_head;
        auto token = [&](Index row) { return (queries.first + row) / group(); };
        auto channel = [&](Index row) {
            return (kv_head * group() + (queries.first + row) % group()) * head_dim;
        };
        for (Index row = 0; row < queries.size(); ++row) {
            rotate(token(row), space_.projected[token(row)] + channel(row), scratch.queries[row]);
        }

        Attending attending(scratch, queries.size(), head_dim);
        for (const Run& run : sequence.runs) {
            Index slot = run.slots[index];
            if (slot < 0) continue;
            attending.add({run.keys, slot, run.tokens, head_dim},
                          {run.values, slot, run.tokens, head_dim}, run.tokens, run.bias,
                          run.biases ? run.biases + slot * run.tokens : nullptr,
                          [&](Index) { return run.tokens; });
        }
        const OpenRun& own = sequence.own;
        Stored keys{Stored::float32, own.keys, nullptr},
            values{Stored::float32, own.values, nullptr};
        auto up_to_itself = [&](Index row) {
            return own.tokens + token(row) - sequence.rows.first + 1;
        };
        attending.add({keys, index, own.capacity, head_dim},
                      {values, index, own.capacity, head_dim}, up_to_itself(queries.size() - 1), 0,
                      nullptr, up_to_itself);

        for (Index row = 0; row < queries.size(); ++row) {
            attending.write(row, space_.inner[token(row)] + channel(row));
        }
    }

    const AttentionSizes& sizes_;
    const AttentionWeights& weights_;
    const Index layer_;
};

}  // namespace
}  // namespace statecache
