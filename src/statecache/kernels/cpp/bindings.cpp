// The module statecache.kernels.compiled. Every array is checked here, so the kernels check none.
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "checks.h"
#include "kernels.h"
#include "loading.h"

using namespace nanobind::literals;

namespace statecache {
namespace {

std::atomic<const Kernels*> kernels = usable_kernels().front();

// The values, with float16 as its bits, and their scales.
using StoredArrays = std::tuple<nb::ndarray<nb::ro, nb::c_contig>, Array<const float>>;
// The fields of a `StoredRun` and of a `Piece` in engine/native/passes.py.
using RunArrays =
    std::tuple<StoredArrays, StoredArrays, double, Array<const float>, Array<const std::int64_t>>;
using SequenceArrays =
    std::tuple<Array<const std::int64_t>, Array<const float>, Array<const float>, Array<float>,
               Array<float>, Array<float>, std::vector<RunArrays>, Array<float>, Array<float>,
               Index, Index, Array<float>, Array<float>, Array<float>>;

// `shape` is (..., tokens, head_dim).
Stored stored(const StoredArrays& arrays, Shape shape) {
    const auto& [values, scales] = arrays;
    require(shape_of(values) == shape, "a run has the wrong shape");
    require(reinterpret_cast<std::uintptr_t>(values.data()) % values.itemsize() == 0,
            "a run is not aligned");
    shape.end()[-2] = 1;
    const float* factors = checked(scales, "a run's scales", shape);
    auto dtype = values.dtype();
    if (dtype == nb::dtype<float>()) return {Stored::float32, values.data(), factors};
    if (dtype == nb::dtype<std::int16_t>()) return {Stored::float16, values.data(), factors};
    if (dtype == nb::dtype<std::int8_t>()) return {Stored::int8, values.data(), factors};
    throw nb::type_error("a run has the wrong dtype");
}

class LanguageModel {
public:
    LanguageModel(nb::handle config, const nb::dict& arrays, int threads)
        : weights_(config, arrays), space_(weights_.model.config, threads), threads_(threads) {
        require(threads > 0, "threads must be at least 1");
    }

    void forward(const std::vector<SequenceArrays>& sequences) {
        Pass pass;
        for (const SequenceArrays& arrays : sequences) add(arrays, pass);
        Index length = pass.tokens.size();
        require(0 < length && length <= pass_tokens, "a pass reads from 1 to PASS_TOKENS tokens");
        nb::gil_scoped_release released;
        std::lock_guard lock(space_in_use_);
        kernels.load()->forward(weights_.model, pass, space_, Pool::of(threads_));
    }

private:
    void add(const SequenceArrays& arrays, Pass& pass) const {
        const auto& [tokens, ssm, conv, new_ssm, new_conv, log_decay, runs, keys, values, kept,
                     position, logits, summary, queries] = arrays;
        const Config& config = weights_.model.config;
        Index first = pass.tokens.size(), length = tokens.size();
        Index last = logits.size() / config.vocab_size;
        require(0 < length && last <= length, "there are no tokens, or more rows of logits");
        const std::int64_t* given = checked(tokens, "tokens", {length});
        for (Index t = 0; t < length; ++t) {
            auto id = pass.tokens.emplace_back(given[t]);  // which no other thread can change
            require(0 <= id && id < config.vocab_size, "a token id is outside the vocabulary");
        }
        Sequence& sequence = pass.sequences.emplace_back();
        sequence.rows = {first, first + length};

        const Mamba2Sizes& mamba2 = config.mamba2;
        Index layers = weights_.recurrent_layers;
        Shape of_ssm{layers, mamba2.heads, mamba2.head_dim, mamba2.d_state};
        Shape of_conv{layers, mamba2.channels(), mamba2.d_conv - 1};
        sequence.before = {checked(ssm, "ssm", of_ssm), checked(conv, "conv", of_conv)};
        sequence.after = {checked(new_ssm, "ssm", of_ssm), checked(new_conv, "conv", of_conv)};
        sequence.log_decay = checked(log_decay, "log_decay", {layers, mamba2.heads});

        for (const RunArrays& each : runs) sequence.runs.push_back(run(each));
        Index capacity = tokens_in(keys);
        require(0 <= kept && kept <= capacity - length, "the keys have no room for the tokens");
        sequence.own = {checked(keys, "keys", run_shape(capacity)),
                        checked(values, "values", run_shape(capacity)), kept, capacity};
        sequence.position = position;

        sequence.logits = checked(logits, "logits", {last, config.vocab_size});
        sequence.last = last;
        sequence.summary = checked(summary, "summary", {config.d_model});
        if (queries.size()) {
            const AttentionSizes& sizes = config.attention;
            Shape shape{length, weights_.attention_layers, sizes.heads, sizes.head_dim};
            sequence.queries = {checked(queries, "queries", shape), shape[1] * sizes.d_inner()};
        }
    }

    Run run(const RunArrays& arrays) const {
        const auto& [keys, values, bias, biases, slots] = arrays;
        Index tokens = tokens_in(std::get<0>(keys));
        Shape shape = run_shape(tokens);
        Index heads = shape[0] * shape[1], count = 0;
        const std::int64_t* given = checked(slots, "a run's slots", {heads});
        std::vector<Index> own(given, given + heads);  // which no other thread can change
        for (Index slot : own) count = std::max(count, slot + 1);
        bool is_by_layer = count == heads && std::get<0>(keys).shape(0) > 1;
        if (!is_by_layer) shape = {1, count, tokens, shape[3]};
        const float* by_key = biases.size() ? checked(biases, "biases", {count, tokens}) : nullptr;
        return {stored(keys, shape), stored(values, shape), tokens, float(bias), by_key, own};
    }

    template <class Any>
    static Index tokens_in(const Any& keys) {
        require(keys.ndim() == 4, "keys have shape (layers, kv_heads, tokens, head_dim)");
        return keys.shape(2);
    }

    Shape run_shape(Index tokens) const {
        const AttentionSizes& sizes = weights_.model.config.attention;
        return {weights_.attention_layers, sizes.kv_heads, tokens, sizes.head_dim};
    }

    Weights weights_;
    Workspace space_;
    std::mutex space_in_use_;
    int threads_;
};

void quantize(Array<const float> values, Array<std::int8_t> ints, Array<float> scales,
              int threads) {
    Shape shape = shape_of(values);
    require(shape.size() >= 2, "values must have rows and columns");
    Stack stack{1, shape.end()[-2], shape.back()};
    for (auto size = shape.begin(); size < shape.end() - 2; ++size) stack.matrices *= *size;
    Shape scales_shape = shape;
    scales_shape.end()[-2] = 1;
    const float* from = checked(values, "values", shape);
    std::int8_t* to_ints = checked(ints, "ints", shape);
    float* to_scales = checked(scales, "scales", scales_shape);
    nb::gil_scoped_release released;
    kernels.load()->quantize(stack, from, to_ints, to_scales, Pool::of(threads));
}

void mix(Array<const float> weights, const std::vector<Array<const std::int8_t>>& values,
         const std::vector<Array<const float>>& scales, Array<float> sum, int threads) {
    Shape shape = shape_of(sum);
    require(shape.size() == 4, "a state has shape (layers, heads, head_dim, d_state)");
    require(values.size() == scales.size(), "each state needs its values and its scales");
    Index layers = shape[0], heads = shape[1], head_dim = shape[2], d_state = shape[3];
    std::vector<QuantizedState> states;
    for (std::size_t k = 0; k < values.size(); ++k) {
        states.push_back({checked(values[k], "values", shape),
                          checked(scales[k], "scales", {layers, heads, 1, d_state})});
    }
    const float* factors = checked(weights, "weights", {Index(states.size()), layers, heads});
    float* to = checked(sum, "sum", shape);
    nb::gil_scoped_release released;
    kernels.load()->mix({layers * heads, head_dim, d_state}, factors, states, to,
                        Pool::of(threads));
}

void mix_halves(Array<const float> weights, const std::vector<Array<const std::int16_t>>& bits,
                Array<float> sum, int threads) {
    Shape shape = shape_of(sum);
    require(shape.size() == 2, "a state has shape (matrices, size)");
    std::vector<const std::int16_t*> states;
    for (const auto& state : bits) states.push_back(checked(state, "values", shape));
    const float* factors = checked(weights, "weights", {Index(states.size()), shape[0]});
    float* to = checked(sum, "sum", shape);
    nb::gil_scoped_release released;
    kernels.load()->mix_halves(shape[0], shape[1], factors, states, to, Pool::of(threads));
}

// Zero, and then the running sums of `sizes`, each of which is from `least` to `most`.
template <class T>
std::vector<Index> starts(const Array<const T>& sizes, const char* name, Index count, Index least,
                          Index most) {
    const T* each = checked(sizes, name, {count});
    std::vector<Index> found{0};
    for (Index i = 0; i < count; ++i) {
        require(least <= each[i] && each[i] <= most, "a rank or a count of bits is out of range");
        found.push_back(found.back() + each[i]);
    }
    return found;
}

// From `matrices` to `columns`, or back: into whichever is not const.
template <class Matrices, class Values>
void change_basis(Array<Matrices> matrices, Array<const float> vectors,
                  Array<const std::int64_t> ranks, Array<Values> columns, int threads) {
    Shape shape = shape_of(matrices);
    require(shape.size() == 3 && vectors.ndim() == 3, "matrices and bases have three axes");
    Index count = vectors.shape(0);
    require(count > 0 && shape[0] % count == 0, "each basis serves as many matrices");
    std::vector<Index> first_column = starts(ranks, "ranks", shape[0], 0, shape[2]);
    Stack stack{shape[0], shape[1], shape[2]};
    Bases bases{count, checked(vectors, "bases", {count, shape[2], shape[2]}), first_column.data()};
    Matrices* whole = checked(matrices, "matrices", shape);
    Values* parts =
        checked(columns, "columns", {first_column.back(), round_up(shape[1], word_bits)});
    nb::gil_scoped_release released;
    if constexpr (std::is_const_v<Matrices>) {
        kernels.load()->to_columns(stack, bases, whole, parts, Pool::of(threads));
    } else {
        kernels.load()->add_columns(stack, bases, parts, whole, Pool::of(threads));
    }
}

template <class T>
Shape shape_of_columns(const Array<T>& columns) {
    Shape shape = shape_of(columns);
    require(shape.size() == 2 && shape[1] % word_bits == 0, "a column is a whole number of words");
    return shape;
}

void to_planes(Array<const float> columns, Array<const std::int8_t> bits,
               Array<const float> spreads, Array<std::uint8_t> planes, Array<std::int8_t> steps,
               int threads) {
    Shape shape = shape_of_columns(columns);
    std::vector<Index> first_plane = starts(bits, "bits", shape[0], 1, 8);
    const float* from = checked(columns, "columns", shape);
    const float* by_column = checked(spreads, "spreads", {shape[0]});
    std::uint8_t* levels = checked(planes, "planes", {first_plane.back(), shape[1] / 8});
    std::int8_t* chosen = checked(steps, "steps", {shape[0]});
    nb::gil_scoped_release released;
    kernels.load()->to_planes({shape[0], shape[1] / word_bits, first_plane.data()}, from, by_column,
                              levels, chosen, Pool::of(threads));
}

void mix_planes(Array<const float> factors, Array<const std::int8_t> bits,
                const std::vector<Array<const std::uint8_t>>& planes, Array<float> sum,
                int threads) {
    Shape shape = shape_of_columns(sum);
    std::vector<Index> first_plane = starts(bits, "bits", shape[0], 1, 8);
    std::vector<const std::uint8_t*> states;
    for (const auto& state : planes) {
        states.push_back(checked(state, "planes", {first_plane.back(), shape[1] / 8}));
    }
    const float* by_column = checked(factors, "factors", {Index(states.size()), shape[0]});
    float* to = checked(sum, "sum", shape);
    nb::gil_scoped_release released;
    kernels.load()->mix_planes({shape[0], shape[1] / word_bits, first_plane.data()}, by_column,
                               states, to, Pool::of(threads));
}

void rotate(Array<float> matrices, Array<const float> cosines, Array<const float> sines,
            int threads) {
    Shape shape = shape_of(matrices);
    require(shape.size() == 3 && shape[2] % 2 == 0, "keys have shape (heads, tokens, 2 * half)");
    const float* cos = checked(cosines, "cosines", {shape[1], shape[2] / 2});
    const float* sin = checked(sines, "sines", {shape[1], shape[2] / 2});
    float* keys = checked(matrices, "keys", shape);
    nb::gil_scoped_release released;
    kernels.load()->rotate({shape[0], shape[1], shape[2]}, cos, sin, keys, Pool::of(threads));
}

void attention_by_region(Array<const float> queries, const std::vector<StoredArrays>& keys,
                         Array<const std::int64_t> owners, Array<float> weights, int threads) {
    Shape shape = shape_of(queries);
    require(shape.size() == 3 && weights.ndim() == 3, "queries and weights have three axes");
    Index tokens = 0, regions = weights.shape(2);
    std::vector<StoredKeys> segments;
    for (const StoredArrays& each : keys) {
        require(std::get<0>(each).ndim() == 3, "keys have shape (heads, tokens, head_dim)");
        Index count = std::get<0>(each).shape(1);
        segments.push_back({stored(each, {shape[0], count, shape[2]}), count});
        tokens += count;
    }
    require(tokens > 0, "there are no keys");
    const std::int64_t* given = checked(owners, "owners", {tokens});
    std::vector<Index> own(given, given + tokens);  // which no other thread can change
    for (Index owner : own) require(0 <= owner && owner < regions, "an owner is no region");
    const float* from = checked(queries, "queries", shape);
    float* to = checked(weights, "weights", {shape[0], shape[1], regions});
    nb::gil_scoped_release released;
    kernels.load()->attention_by_region({shape[0], shape[1], shape[2]}, from, segments, own,
                                        regions, to, Pool::of(threads));
}

std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
    for (const Kernels* usable : usable_kernels()) names.emplace_back(usable->instruction_set);
    return names;
}

void use_instruction_set(const std::string& name) {
    for (const Kernels* usable : usable_kernels()) {
        if (name != usable->instruction_set) continue;
        kernels = usable;
        return;
    }
    throw std::invalid_argument("this processor has no instruction set " + name);
}

}  // namespace
}  // namespace statecache

NB_MODULE(compiled, module) {
    using namespace statecache;
    nb::set_leak_warnings(false);  // a daemon thread may hold a model when the process ends
    module.attr("PANEL_WIDTH") = panel_width;
    module.attr("STRANDS") = strands;
    module.attr("BLOCK_INPUTS") = block_inputs;
    module.attr("WEIGHT_NORM") = weight_norm;
    module.attr("BLOCK_TOKENS") = block_tokens;
    module.attr("PASS_TOKENS") = pass_tokens;
    module.def("instruction_set", [] { return kernels.load()->instruction_set; });
    module.def("instruction_sets", instruction_sets);
    module.def("use_instruction_set", use_instruction_set, "name"_a);
    // Nothing is converted: that would hide a mistake, and lose what is written to an output.
    module.def("quantize", quantize, "values"_a.noconvert(), "ints"_a.noconvert(),
               "scales"_a.noconvert(), "threads"_a);
    module.def("mix", mix, "weights"_a.noconvert(), "values"_a.noconvert(), "scales"_a.noconvert(),
               "sum"_a.noconvert(), "threads"_a);
    module.def("mix_halves", mix_halves, "weights"_a.noconvert(), "bits"_a.noconvert(),
               "sum"_a.noconvert(), "threads"_a);
    module.def("to_columns", change_basis<const float, float>, "matrices"_a.noconvert(),
               "bases"_a.noconvert(), "ranks"_a.noconvert(), "columns"_a.noconvert(), "threads"_a);
    module.def("add_columns", change_basis<float, const float>, "matrices"_a.noconvert(),
               "bases"_a.noconvert(), "ranks"_a.noconvert(), "columns"_a.noconvert(), "threads"_a);
    module.def("to_planes", to_planes, "columns"_a.noconvert(), "bits"_a.noconvert(),
               "spreads"_a.noconvert(), "planes"_a.noconvert(), "steps"_a.noconvert(), "threads"_a);
    module.def("mix_planes", mix_planes, "factors"_a.noconvert(), "bits"_a.noconvert(),
               "planes"_a.noconvert(), "sum"_a.noconvert(), "threads"_a);
    module.def("rotate", rotate, "keys"_a.noconvert(), "cosines"_a.noconvert(),
               "sines"_a.noconvert(), "threads"_a);
    module.def("attention_by_region", attention_by_region, "queries"_a.noconvert(),
               "keys"_a.noconvert(), "owners"_a.noconvert(), "weights"_a.noconvert(), "threads"_a);
    nb::class_<LanguageModel>(module, "LanguageModel")
        .def(nb::init<nb::handle, const nb::dict&, int>(), "config"_a, "arrays"_a, "threads"_a)
        .def("forward", &LanguageModel::forward, "pieces"_a.noconvert());
}
