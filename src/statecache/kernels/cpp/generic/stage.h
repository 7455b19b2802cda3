// What every kind of layer does in a pass: parallel loops between two products.
#pragma once

#include "linear.h"

namespace statecache {
namespace {

class Stage {
public:
    Stage(const Config& config, const Pass& pass, Workspace& space, Pool& pool)
        : config_(config), pass_(pass), space_(space), pool_(pool), all_{0, pass.length} {}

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

    // From the residual to the input of `next`.
    void normalise(const float* gain, const Matrix& next, Span tokens) {
        for_tokens(tokens, [&](Index t, Scratch& scratch) {
            set_operand(next, space_.hidden, t, scratch, [&](float* row) {
                rms_norm(space_.residual[t], gain, config_.norm_eps, config_.d_model, row);
            });
        });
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
    const Pass& pass_;
    Workspace& space_;
    Pool& pool_;
    const Span all_;
};

}  // namespace
}  // namespace statecache
