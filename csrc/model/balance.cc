#include "model/balance.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/arithmetic.h"
#include "base/tensor.h"
#include "base/thread_pool.h"

namespace fused_vit {
namespace {

// One for each channel. In double, since the squares of floats can leave float's range.
using Sizes = std::vector<double>;

constexpr int kRun = 256;  // columns that are read at a time

// Calls visit(first column, values, count) along one row of a matrix.
template <class Visit>
void read_row(const fv_tensor& matrix, int64_t row, Visit visit) {
  const int columns = static_cast<int>(matrix.shape[matrix.rank - 1]);
  for (int first = 0; first < columns; first += kRun) {
    float values[kRun];
    const int count = std::min(kRun, columns - first);
    read_floats(matrix, row * columns + first, count, values);
    visit(first, values, count);
  }
}

// The root mean square of each output of a product, if its inputs have these and are independent.
Sizes output_sizes(const fv_tensor& matrix, const Sizes& inputs) {
  const int columns = static_cast<int>(matrix.shape[1]);
  Sizes sizes(columns);
  parallel_for(num_threads(), ceil_div(columns, kRun), [&](int task, int) {
    const int first = task * kRun, count = std::min(kRun, columns - first);
    double squares[kRun] = {};
    for (int64_t row = 0; row < matrix.shape[0]; ++row) {
      float values[kRun];
      read_floats(matrix, row * columns + first, count, values);
      for (int j = 0; j < count; ++j) squares[j] += std::pow(values[j] * inputs[row], 2);
    }
    for (int j = 0; j < count; ++j) sizes[first + j] = std::sqrt(squares[j]);
  });
  return sizes;
}

// The length of each row, with each column divided by the size of its output: quantisation gives
// each column a step of its own, so only relative sizes within a column matter.
Sizes row_sizes(const fv_tensor& matrix, Sizes outputs) {
  for (double& size : outputs) size = size > 0 ? 1 / size : 1;
  Sizes sizes(matrix.shape[0]);
  parallel_for(num_threads(), static_cast<int>(sizes.size()), [&](int row, int) {
    double squares[kRun] = {};
    read_row(matrix, row, [&](int first, const float* values, int count) {
      for (int j = 0; j < count; ++j) squares[j] += std::pow(values[j] * outputs[first + j], 2);
    });
    sizes[row] = std::sqrt(std::reduce(squares, squares + kRun));
  });
  return sizes;
}

Sizes with_bias(Sizes sizes, const Sizes& bias) {
  for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = std::hypot(sizes[i], bias[i]);
  return sizes;
}

// What each row and each column of a weight is multiplied by. A vector has only columns.
struct Factors {
  std::vector<double> rows, columns;  // empty: all 1

  std::unique_ptr<float[]> applied_to(const fv_tensor& weight) const {
    std::unique_ptr<float[]> out(new float[element_count(weight)]);
    const int64_t width = weight.shape[weight.rank - 1];
    parallel_for(num_threads(), static_cast<int>(element_count(weight) / width), [&](int row, int) {
      const double factor = rows.empty() ? 1 : rows[row];
      read_row(weight, row, [&](int first, const float* values, int count) {
        for (int j = 0; j < count; ++j)
          out[row * width + first + j] =
              values[j] * factor * (columns.empty() ? 1 : columns[first + j]);
      });
    });
    return out;
  }
};

bool is_zero_row(const fv_tensor& matrix, int64_t row) {
  for (int64_t column = 0; column < matrix.shape[1]; ++column) {
    float value;
    read_floats(matrix, row * matrix.shape[1] + column, 1, &value);
    if (value != 0) return false;
  }
  return true;
}

// The factors for `count` pairs of channels, whose products are added up. `left` is the side that
// may be rounded to float16.
void even_out(int count, const double* left, const double* right, double* left_factors,
              double* right_factors) {
  // A channel within this of the typical size is left alone: sizes are only estimates.
  constexpr double kStandsOut = 4;
  constexpr double kTypicalRange = 64;  // around 1, so that a whole layer stays inside float16's
  constexpr double kMostShift = 120;    // keeps a factor inside float32's range

  // Neither the products nor the median ratio can be moved by rescaling a few channels.
  double products = 0;
  std::vector<double> ratios;
  for (int i = 0; i < count; ++i) {
    products += left[i] * right[i];
    if (left[i] > 0 && right[i] > 0) ratios.push_back(left[i] / right[i]);
  }
  if (!std::isfinite(products)) return;
  if (ratios.empty()) {  // every pair has a zero, as in a pruned head
    std::fill_n(left_factors, count, 0);
    std::fill_n(right_factors, count, 0);
    return;
  }
  const auto median = ratios.begin() + ratios.size() / 2;
  std::nth_element(ratios.begin(), median, ratios.end());
  const double product = products / ratios.size();
  const double typical_left =
      std::clamp(std::sqrt(product * *median), 1 / kTypicalRange, kTypicalRange);
  const double typical_right = product / typical_left;

  for (int i = 0; i < count; ++i) {
    const double l = left[i] / typical_left, r = right[i] / typical_right;
    if (std::max(l, r) <= kStandsOut) continue;
    if (l == 0 || r == 0) {
      left_factors[i] = right_factors[i] = 0;
    } else {
      const double shift = std::clamp(std::round(std::log2(r / l) / 2), -kMostShift, kMostShift);
      left_factors[i] = std::exp2(shift);
      right_factors[i] = std::exp2(-shift);
    }
  }
}

struct Evened {
  Evened(const Sizes& left_sizes, const Sizes& right_sizes)
      : left(left_sizes.size(), 1), right(left) {
    even_out(static_cast<int>(left.size()), left_sizes.data(), right_sizes.data(), left.data(),
             right.data());
  }

  std::vector<double> left, right;
};

// Collects the factors for one layer's weights, and applies them all at the end.
class Balancer {
 public:
  explicit Balancer(LayerWeights& weights) : weights_(weights) {}

  Sizes vector(WeightIndex index, int size) const {
    const std::vector<float> values = weights_.floats(index, size);
    return {values.begin(), values.end()};
  }

  void scale_inputs(const LinearSpec& linear, const std::vector<double>& factors) {
    if (changes(linear.weight, factors)) factors_[linear.weight].rows = factors;
  }

  void scale_vector(WeightIndex index, const std::vector<double>& factors) {
    if (changes(index, factors)) factors_[index].columns = factors;
  }

  // Of a linear layer or a norm.
  template <class Spec>
  void scale_outputs(const Spec& spec, const std::vector<double>& factors) {
    scale_vector(spec.weight, factors);
    scale_vector(spec.bias, factors);
  }

  // Returns the sizes of the product's outputs, without its bias. Without a norm, nothing is known
  // of the inputs, and they count as of size 1.
  Sizes even_out_norm(const std::optional<NormSpec>& norm, const LinearSpec& linear) {
    const fv_tensor& weight = weights_[linear.weight];
    if (!norm) return output_sizes(weight, Sizes(linear.inputs, 1));
    const Sizes inputs = with_bias(vector(norm->weight, norm->dim), vector(norm->bias, norm->dim));
    const Sizes sizes = output_sizes(weight, inputs);
    const Evened evened(inputs, row_sizes(weight, sizes));
    scale_outputs(*norm, evened.left);
    scale_inputs(linear, evened.right);
    return sizes;
  }

  void even_out_layer_scale(const LinearSpec& linear, const Sizes& outputs) {
    Sizes scales = vector(linear.layer_scale, linear.outputs);
    for (double& scale : scales) scale = std::abs(scale);
    const Evened evened(with_bias(outputs, vector(linear.bias, linear.outputs)), scales);
    scale_outputs(linear, evened.left);
    scale_vector(linear.layer_scale, evened.right);
  }

  void apply() {
    for (const auto& [index, factors] : factors_)
      weights_.replace(index, factors.applied_to(weights_[index]));
  }

 private:
  static bool changes(WeightIndex index, const std::vector<double>& factors) {
    return index != kNoWeight &&
           std::any_of(factors.begin(), factors.end(), [](double f) { return f != 1; });
  }

  LayerWeights& weights_;
  std::map<WeightIndex, Factors> factors_;
};

void balance_attention(const AttentionSpec& spec, LayerWeights& weights) {
  if (spec.qkv.code_scales != kNoWeight || spec.projection.code_scales != kNoWeight) return;
  const int dim = spec.qkv.inputs;
  Balancer balancer(weights);

  // Each is [q | k | v][head][channel].
  const std::vector<float> bias = weights.qkv_bias(spec);
  const Sizes qkv =
      with_bias(balancer.even_out_norm(spec.norm, spec.qkv), {bias.begin(), bias.end()});
  std::vector<double> factors(3 * dim, 1);
  for (int q = 0, size = dim / spec.heads; q < dim; q += size)
    even_out(size, &qkv[q], &qkv[dim + q], &factors[q], &factors[dim + q]);

  const fv_tensor& projection = weights[spec.projection.weight];
  const Sizes v(qkv.begin() + 2 * dim, qkv.end()), outputs = output_sizes(projection, v);
  const Evened evened(v, row_sizes(projection, outputs));
  std::copy(evened.left.begin(), evened.left.end(), factors.begin() + 2 * dim);

  balancer.scale_outputs(spec.qkv, factors);
  balancer.scale_vector(spec.q_bias, {factors.begin(), factors.begin() + dim});
  balancer.scale_vector(spec.v_bias, evened.left);
  balancer.scale_inputs(spec.projection, evened.right);
  if (spec.projection.layer_scale != kNoWeight)
    balancer.even_out_layer_scale(spec.projection, outputs);
  balancer.apply();
}

void balance_ffn(const FfnSpec& spec, LayerWeights& weights) {
  if (spec.fc1.code_scales != kNoWeight || spec.fc2.code_scales != kNoWeight) return;
  const int hidden = spec.fc1.outputs;
  Balancer balancer(weights);
  const Sizes inputs = with_bias(balancer.even_out_norm(spec.norm, spec.fc1),
                                 balancer.vector(spec.fc1.bias, hidden));

  const fv_tensor& fc2 = weights[spec.fc2.weight];
  std::vector<double> used(hidden, 1);
  for (int i = 0; i < hidden; ++i) {
    if (inputs[i] == 0 || is_zero_row(fc2, i)) used[i] = 0;  // either GELU of 0 is 0
  }
  balancer.scale_outputs(spec.fc1, used);
  balancer.scale_inputs(spec.fc2, used);
  if (spec.fc2.layer_scale != kNoWeight)
    balancer.even_out_layer_scale(spec.fc2, output_sizes(fc2, inputs));
  balancer.apply();
}

}  // namespace

void balance(const LayerSpec& layer, LayerWeights& weights) {
  if (const auto* spec = std::get_if<AttentionSpec>(&layer.details))
    balance_attention(*spec, weights);
  if (const auto* spec = std::get_if<FfnSpec>(&layer.details)) balance_ffn(*spec, weights);
}

}  // namespace fused_vit
