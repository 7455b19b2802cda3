// Runs every instruction set that the processor has, on several threads, against the portable one
// on one thread. It needs no Python, so it runs under an emulator. Prints the sets that agree.
// Build it with fused multiply-adds, without which the portable set rounds otherwise.
#include <cstdio>
#include <deque>
#include <random>

#include "kernels.h"

using namespace statecache;

namespace {

enum class Precision { fp32, w8a16, w8a8 };

// Random arrays, the same for every instance, which last as long as it does.
class Arrays {
public:
    float* floats(Index size, float low = -1, float high = 1) {
        std::uniform_real_distribution<float> draw(low, high);
        auto& array = floats_.emplace_back(size);
        for (float& value : array) value = draw(random_);
        return array.data();
    }

    std::int8_t* ints(Index size, int largest = 127) {
        std::uniform_int_distribution<int> draw(-largest, largest);
        auto& array = ints_.emplace_back(size);
        for (std::int8_t& value : array) value = draw(random_);
        return array.data();
    }

    Matrix matrix(Index panels, Index inputs, Precision precision) {
        Index outputs = panels * panel_width, count = outputs * round_up(inputs, block_inputs);
        float size = 1 / std::sqrt(inputs);
        Matrix matrix{inputs, panels};
        matrix.output_scales = floats(outputs, 0, size / 64);
        matrix.input_scales = floats(inputs, 0.5, 1);
        if (precision == Precision::fp32) matrix.floats = floats(count, -size, size);
        if (precision == Precision::w8a16) matrix.ints = ints(count);
        if (precision == Precision::w8a8) {
            auto* bytes = reinterpret_cast<std::uint8_t*>(ints(count, 31));  // within weight_norm
            for (Index i = 0; i < count; ++i) bytes[i] ^= 128;
            matrix.bytes = bytes;
        }
        return matrix;
    }

private:
    std::mt19937 random_;
    std::deque<std::vector<float>> floats_;
    std::deque<std::vector<std::int8_t>> ints_;
};

using Results = std::vector<std::vector<float>>;

// A Mamba-2 layer, an attention layer and another Mamba-2 layer, each with an MLP; or a
// transformer.
Model random_model(const Config& config, Precision precision, Arrays& arrays) {
    const Mamba2Sizes& mamba2 = config.mamba2;
    Index xBC = panels_for(mamba2.channels()), d_model = config.d_model, d_inner = mamba2.d_inner();
    auto in_proj = [&](Index panels) { return arrays.matrix(panels, d_model, precision); };
    auto out_proj = [&](Index size) { return arrays.matrix(panels_for(d_model), size, precision); };
    Matrix embedding = arrays.matrix(panels_for(config.vocab_size), d_model,
                                     std::min(precision, Precision::w8a16));
    Model model{config, embedding, {}, arrays.floats(d_model), embedding};
    model.frequencies = arrays.floats(config.attention.head_dim / 2, 0, 1);
    for (bool attends : {false, true, false}) {
        Layer& layer = model.layers.emplace_back();
        layer.norm = arrays.floats(d_model);
        if (attends || !mamba2.heads) {
            layer.attention = AttentionWeights{in_proj(panels_for(config.attention.projected())),
                                               out_proj(config.attention.d_inner()),
                                               arrays.floats(config.attention.projected()),
                                               arrays.floats(config.attention.projected())};
        } else {
            layer.mamba2 =
                Mamba2Weights{in_proj(xBC + panels_for(mamba2.heads) + panels_for(d_inner)),
                              arrays.floats(xBC * (mamba2.d_conv + 1) * panel_width),
                              arrays.floats(mamba2.heads, -3, -1),
                              arrays.floats(mamba2.heads, -1, 0),
                              arrays.floats(mamba2.heads),
                              arrays.floats(d_inner),
                              out_proj(d_inner)};
        }
        layer.mlp_norm = arrays.floats(d_model);
        layer.mlp = {in_proj(2 * panels_for(config.d_mlp)), out_proj(config.d_mlp)};
    }
    return model;
}

void add_forward(const Kernels& kernels, int threads, const Config& config, Precision precision,
                 Results& results) {
    constexpr Index recurrent_layers = 2, stored_tokens = block_keys + 3;
    constexpr Index capacity = pass_tokens + block_tokens + 11;
    Arrays arrays;
    Model model = random_model(config, precision, arrays);
    Workspace space(config, threads);
    const Mamba2Sizes& mamba2 = config.mamba2;
    std::vector<float> ssm(recurrent_layers * mamba2.d_inner() * mamba2.d_state);
    std::vector<float> conv(recurrent_layers * mamba2.channels() * (mamba2.d_conv - 1));
    std::vector<float> log_decay(recurrent_layers * mamba2.heads);
    Index heads = config.attention.kv_heads * (mamba2.heads ? 1 : 3);
    Index width = heads * config.attention.head_dim;
    std::vector<float> keys(capacity * width), values(capacity * width);
    Run run{{Stored::int8, arrays.ints(stored_tokens * width), arrays.floats(width, 0, 0.01)},
            {Stored::float32, arrays.floats(stored_tokens * width), nullptr},
            stored_tokens,
            -0.5,
            arrays.floats(stored_tokens * heads)};
    for (Index head = 0; head < heads; ++head) run.slots.push_back(head);
    Index kept = 0;
    for (Index length : {pass_tokens, Index{1}, Index{2}, Index{3}, Index{4}, block_tokens + 1}) {
        std::vector<std::int64_t> tokens;
        for (Index t = 0; t < length; ++t) tokens.push_back((t * t + length) % config.vocab_size);
        std::vector<float> logits(length * config.vocab_size), summary(config.d_model);
        Sequence sequence{{0, length},
                          {ssm.data(), conv.data()},
                          {ssm.data(), conv.data()},
                          log_decay.data(),
                          {run},
                          {keys.data(), values.data(), kept, capacity},
                          stored_tokens + kept,
                          logits.data(),
                          length,
                          summary.data()};
        kernels.forward(model, {tokens, {sequence}}, space, Pool::of(threads));
        kept += length;
        results.insert(results.end(), {ssm, conv, log_decay, keys, values, logits, summary});
    }
}

void add_states(const Kernels& kernels, int threads, Stack shape, Results& results) {
    constexpr Index count = 7;
    Index size = shape.matrices * shape.rows * shape.columns,
          columns = shape.matrices * shape.columns;
    Arrays arrays;
    std::vector<QuantizedState> states;
    for (Index k = 0; k < count; ++k) {
        std::int8_t* ints = arrays.ints(size);
        float* scales = arrays.floats(columns);
        kernels.quantize(shape, arrays.floats(size), ints, scales, Pool::of(threads));
        states.push_back({ints, scales});
        results.emplace_back(ints, ints + size);
        results.emplace_back(scales, scales + columns);
    }
    float* sum = results.emplace_back(size).data();
    kernels.mix(shape, arrays.floats(count * shape.matrices), states, sum, Pool::of(threads));

    std::vector<std::int16_t> bits(size);
    for (Index i = 0; i < size; ++i) bits[i] = (i * 997 % 0x7c00) - i % 2 * 0x8000;  // all finite
    kernels.mix_halves(shape.matrices, shape.rows * shape.columns,
                       arrays.floats(2 * shape.matrices), {bits.data(), bits.data()},
                       results.emplace_back(size).data(), Pool::of(threads));
}

void add_coded(const Kernels& kernels, int threads, Stack shape, Results& results) {
    Arrays arrays;
    Pool& pool = Pool::of(threads);
    Index size = shape.matrices * shape.rows * shape.columns;
    Index width = round_up(shape.rows, word_bits);
    std::vector<Index> first_column{0}, first_plane{0};
    for (Index i = 0; i < shape.matrices; ++i) first_column.push_back(first_column[i] + 7 * i);
    Index count = first_column.back();
    for (Index i = 0; i < count; ++i) first_plane.push_back(first_plane[i] + 1 + i % 8);
    Bases bases{1, arrays.floats(shape.columns * shape.columns), first_column.data()};
    Columns columns{count, width / word_bits, first_plane.data()};

    kernels.to_columns(shape, bases, arrays.floats(size),
                       results.emplace_back(count * width).data(), pool);
    std::vector<std::uint8_t> planes(first_plane.back() * width / 8);
    kernels.to_planes(columns, arrays.floats(count * width), arrays.floats(count, 0.5, 1),
                      planes.data(), arrays.ints(count), pool);
    float* sum = results.emplace_back(count * width).data();
    kernels.mix_planes(columns, arrays.floats(2 * count), {planes.data(), planes.data()}, sum,
                       pool);
    kernels.add_columns(shape, bases, sum, results.emplace_back(size).data(), pool);
}

void add_keys(const Kernels& kernels, int threads, Stack shape, Results& results) {
    constexpr Index tokens = 20, regions = 9;
    Arrays arrays;
    Index size = shape.matrices * shape.rows * shape.columns;
    Index channels = shape.matrices * shape.columns;
    float* queries = arrays.floats(size);
    kernels.rotate(shape, arrays.floats(size), arrays.floats(size), queries, Pool::of(threads));
    Stored keys{Stored::int8, arrays.ints(tokens * channels), arrays.floats(channels, 0, 0.01)};
    std::vector<Index> owners;
    for (Index t = 0; t < 2 * tokens; ++t) owners.push_back(t * t % regions);
    float* weights = results.emplace_back(shape.matrices * shape.rows * regions).data();
    kernels.attention_by_region(shape, queries, {{keys, tokens}, {keys, tokens}}, owners, regions,
                                weights, Pool::of(threads));
}

Results compute(const Kernels& kernels, int threads) {
    Results results;
    for (const Config& config :
         {Config{64, 96, 48, 1e-5, 1, {4, 32, 16, 1, 4, 0, 100}, {4, 2, 32}},
          Config{37, 51, 21, 1e-5, 2, {3, 19, 13, 3, 6, 0.05, 0.2}, {5, 1, 22}}}) {
        for (Precision precision : {Precision::fp32, Precision::w8a16}) {
            add_forward(kernels, threads, config, precision, results);
        }
    }
    for (Stack shape : {Stack{3, 16, 32}, Stack{5, 7, 75}}) {
        add_states(kernels, threads, shape, results);
        add_coded(kernels, threads, shape, results);
        add_keys(kernels, threads, shape, results);
    }
    return results;
}

// These agree to the bit. 8-bit rounding would magnify any difference into one between the states
// that two machines make.
Results compute_transformers(const Kernels& kernels, int threads) {
    Results results;
    for (const Config& config : {Config{128, 96, 192, 1e-5, 1, {}, {4, 2, 32}},
                                 Config{77, 51, 21, 1e-5, 2, {}, {5, 1, 22}}}) {
        add_forward(kernels, threads, config, Precision::w8a8, results);
    }
    return results;
}

bool is_close(const std::vector<float>& found, const std::vector<float>& expected) {
    double error = 0, size = 0;
    for (std::size_t i = 0; i < expected.size(); ++i) {
        error += std::pow(found[i] - expected[i], 2);
        size += std::pow(expected[i], 2);
    }
    return std::sqrt(error) < 1e-4 * std::sqrt(size);
}

}  // namespace

int main() {
    Results expected = compute(portable_kernels, 1);
    Results exact = compute_transformers(portable_kernels, 1);
    for (const Kernels* kernels : usable_kernels()) {
        Results found = compute(*kernels, 3);
        if (!std::equal(found.begin(), found.end(), expected.begin(), is_close) ||
            compute_transformers(*kernels, 3) != exact) {
            std::fprintf(stderr, "%s disagrees\n", kernels->instruction_set);
            return 1;
        }
        std::puts(kernels->instruction_set);
    }
}
