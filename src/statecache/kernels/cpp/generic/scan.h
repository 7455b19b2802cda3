// The Mamba-2 recurrence (Dao and Gu, 2024) of one head, for one token and for many.
//
//     S_t = decay_t·S_(t-1) + dt_t·x_t⊗B_t        y_t = S_t·C_t + D·x_t
#pragma once

#include "tile.h"

namespace statecache {
namespace {

// What the heads of a group share.
struct Group {
    Index d_state;
    Rows<const float> B, C;    // (tokens, d_state)
    Rows<float> B_transposed;  // (blocks * d_state, block_tokens)
    Rows<float> C_dot_B;       // (tokens, block_tokens): against the tokens of the same block
};

struct Head {
    Index head_dim;
    Rows<const float> x;      // (tokens, head_dim), with room for whole panels
    const float *dt, *decay;  // (tokens)
    float D;
    const float* before;  // (head_dim, d_state)
    float* after;         // may be `before`
    Rows<float> y;        // like x
};

constexpr Index step_rows = 2;  // of the state. More would share loads, but break up its stream

// Take a few rows of the state across every token, while the next rows come from memory.
template <Index Height>
void step_through(const Group& group, const Head& head, Index p, Index length) {
    Index d_state = group.d_state, bytes = Height * d_state * sizeof(float);
    const float* before = head.before + p * d_state;
    float* after = head.after + p * d_state;
    Prefetcher ahead(before, 4 * bytes, bytes, Height * length * divide_up(d_state, lanes));
    for (Index t = 0; t < length; ++t, before = after) {
        const float *x = head.x[t] + p, *B_t = group.B[t], *C_t = group.C[t];
        Floats decay = repeat(head.decay[t]), inputs[Height], y[Height] = {};
        UNROLLED for (Index row = 0; row < Height; ++row) inputs[row] = repeat(head.dt[t] * x[row]);
        for_vectors(d_state, [&](Index n, Index count) {
            Floats B = load(B_t + n, count), C = load(C_t + n, count);
            UNROLLED for (Index row = 0; row < Height; ++row) {
                ahead();
                Index at = row * d_state + n;
                Floats state = multiply_add(inputs[row], B, decay * load(before + at, count));
                store(after + at, state, count);
                y[row] = multiply_add(state, C, y[row]);
            }
        });
        UNROLLED for (Index row = 0; row < Height; ++row) {
            head.y[t][p + row] = sum_lanes(y[row]) + head.D * x[row];
        }
    }
}

// The recurrence as written.
inline void step(const Group& group, const Head& head, Index length) {
    for (Index p = 0; p < head.head_dim; p += step_rows) {
        with_constant<step_rows>(std::min(step_rows, head.head_dim - p), [&](auto height) {
            step_through<height>(group, head, p, length);
        });
    }
}

inline Index block_size(Index first, Index length) {
    return std::min(block_tokens, length - first);
}

// Fill in a block's part of B_transposed and C_dot_B.
inline void prepare_block(const Group& group, Index block, Index length) {
    Index first = block * block_tokens, size = block_size(first, length);
    Rows<float> B_transposed = group.B_transposed.from(block * group.d_state);
    transpose(group.B.from(first), B_transposed, size, group.d_state);
    for_tiles(size, [&](Index t, auto height) {
        for (Index s = 0; s < t + height; s += panel_width) {
            Tile<Floats, height> tile;
            tile.add_product(group.C.from(first + t), B_transposed.from(0, s), group.d_state);
            tile.write(group.C_dot_B.from(first + t, s));
        }
    });
}

// A block of the recurrence unrolled, which turns it into matrix products:
//
//     y_t = kept_t·S·C_t + Σ_s attention_ts·x_s        S' = kept_last·S + Σ_s written_s·x_s⊗B_s
//
// The state is transposed and cut into panels, (d_state, panel_width), so that every product runs
// along head_dim.
class Block {
public:
    Block(const Group& group, const Head& head, Index first, Index size)
        : group_(group), head_(head), first_(first), size_(size) {
        static_assert(block_tokens % panel_width == 0);
        // Running products need no exponentials, and stay exact where a decay is 0 or 1.
        Floats written[block_tokens / lanes] = {};
        float kept = 1;
        for (Index t = 0; t < size; ++t) {
            float decay = head.decay[first + t], dt = head.dt[first + t];
            kept_[t] = kept *= decay;
            UNROLLED for (Index s = 0; s < block_tokens; s += lanes) {
                Floats age = float(t - s) - lane_numbers();  // negative for later tokens
                Floats& weight = written[s / lanes];
                weight = age == 0 ? repeat(dt) : weight * decay;
                Floats attention = weight * load(group.C_dot_B[first + t] + s);
                store(attention_[t] + s, age >= 0 ? attention : Floats{});
            }
            attention_[t][t] += head.D;
        }
        std::memcpy(written_, written, sizeof written_);
    }

    // Take the panel of the state that starts at `p` across the block, writing its y if wanted.
    // `fetch` is called once for each of the panel's rows.
    template <class Fetch>
    void cross(Index p, Rows<float> state, bool is_wanted, Fetch fetch) {
        for (Index s = 0; s < size_; ++s) {
            for_vectors(panel_width, [&](Index column, Index) {
                Floats x = load(head_.x[first_ + s] + p + column);
                store(x_[s] + column, x);
                store(written_x_[s] + column, x * written_[s]);
            });
        }
        if (is_wanted) read_out(state, head_.y.from(first_, p));
        advance(state.data, fetch);
    }

private:
    void read_out(Rows<const float> state, Rows<float> y) const {
        for_tiles(size_, [&](Index t, auto height) {
            Tile<Floats, height> tile;
            tile.add_product(group_.C.from(first_ + t), {state.data, panel_width}, group_.d_state);
            tile.each([&](Index row, Index, Floats& sum) { sum *= kept_[t + row]; });
            tile.add_product({attention_[t], block_tokens}, {x_[0], panel_width}, t + height);
            tile.write(y.from(t));
        });
    }

    template <class Fetch>
    void advance(float* state, Fetch fetch) const {
        Rows<const float> B_transposed{group_.B_transposed[first_ / block_tokens * group_.d_state],
                                       block_tokens};
        float kept = kept_[size_ - 1];
        for_tiles(group_.d_state, [&](Index n, auto height) {
            Tile<Floats, height> tile;
            Rows<float> rows{state + n * panel_width, panel_width};
            tile.each([&](Index row, Index column, Floats& sum) {
                if (column == 0) fetch();
                sum = load(rows[row] + column) * kept;
            });
            tile.add_product(B_transposed.from(n), {written_x_[0], panel_width}, size_);
            tile.write(rows);
        });
    }

    const Group& group_;
    const Head& head_;
    Index first_, size_;                                               // in tokens
    alignas(cache_line) float attention_[block_tokens][block_tokens];  // D is on its diagonal
    float x_[block_tokens][panel_width], written_x_[block_tokens][panel_width];
    float kept_[block_tokens];     // how much of the state before the block is left after token t
    float written_[block_tokens];  // dt_s, times how much of it is left at the end of the block
};

// Read `length` tokens, and write y at least for those from `first_wanted` on.
inline void scan(const Group& group, const Head& head, Index length, Index first_wanted,
                 Scratch& scratch) {
    Index d_state = group.d_state;
    auto panel = [&](Index p) { return scratch.state.from(p / panel_width * d_state); };
    auto width = [&](Index p) { return std::min(panel_width, head.head_dim - p); };

    for (Index p = 0; p < head.head_dim; p += panel_width) {
        transpose({head.before + p * d_state, d_state}, panel(p), width(p), d_state);
    }
    // For a short question, waiting on memory would take as long as the arithmetic.
    Index bytes = head.head_dim * d_state * sizeof(float);
    Index steps = divide_up(length, block_tokens) * panels_for(head.head_dim) * d_state;
    Prefetcher next_head(head.before, bytes, bytes, steps);
    Prefetcher destination(head.after, 0, bytes, steps);
    for (Index first = 0; first < length; first += block_tokens) {
        Index end = first + block_size(first, length);
        Block block(group, head, first, end - first);
        for (Index p = 0; p < head.head_dim; p += panel_width) {
            block.cross(p, panel(p), end > first_wanted, [&] {
                next_head();
                destination();
            });
        }
    }
    for (Index p = 0; p < head.head_dim; p += panel_width) {
        transpose(panel(p), {head.after + p * d_state, d_state}, d_state, width(p));
    }
}

}  // namespace
}  // namespace statecache
