// What every kind of layer does in a pass: parallel loops between two products.
#pragma once

#include "linear.h"

namespace statecache {
namespace {

class Stage {
public:
    Stage(const Config& config, const Pass& pass, Workspace& space, Pool& pool)
        : config_(config),
          sequences_(pass.sequences),
          space_(space),
          pool_(pool),
          all_{0, Index(pass.tokens.size())} {}

protected:
    template <class Task>
    void parallel(Index count, Task task) {
        pool_.run(count, [&](Index index, int thread) { task(index, space_.scratch[thread]); });
    }

    template <class Task>
    void for_tokens(Span tokens, Task task) {
        parallel(tokens.size(),
                 [&](Index i, Scratch& scratch) { task(tokens.first + i, scratch); });
    }

    const Sequence& owner(Index token) const {
        const Sequence* sequence = sequences_.data();
        while (token >= sequence->rows.end) ++sequence;
        return *sequence;
    }

    // From a token's residual to row `to` of the input of `next`.
    void normalise(const float* gain, const Matrix& next, Index token, Index to, Scratch& scratch) {
        set_operand(next, space_.hidden, to, scratch, [&](float* row) {
            rms_norm(space_.residual[token], gain, config_.norm_eps, config_.d_model, row);
        });
    }

    void normalise(const float* gain, const Matrix& next, Span tokens) {
        for_tokens(tokens, [&](Index t, Scratch& scratch) { normalise(gain, next, t, t, scratch); });
    }

    // Add to the residual the projection of what fill(token, row) writes.
    template <class Fill>
    void project_out(const Matrix& out_proj, Span tokens, Fill fill) {
        for_tokens(tokens, [&](Index t, Scratch& scratch) {
            set_operand(out_proj, space_.gated, t, scratch, [&](float* row) { fill(t, row); });
        });
        parallel(out_proj.panels, [&](Index panel, Scratch&) {
            Rows<float> residual = space_.residual.from(0, panel * panel_width);
            multiply(out_proj, panel, space_.gated, tokens, residual, Write::add);
        });
    }

    void project_inner(const Matrix& out_proj, Span tokens) {
        project_out(out_proj, tokens, [&](Index t, float* row) {
            std::copy_n(space_.inner[t], out_proj.inputs, row);
        });
    }

    const Config& config_;
    const std::vector<Sequence>& sequences_;
    Workspace& space_;
    Pool& pool_;
    const Span all_;
};

}  // namespace
}  // namespace statecache
