#include "core/balance.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/arithmetic.h"
#include "core/weights.h"
#include "cpu/thread_pool.h"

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
  cpu::parallel_for(cpu::num_threads(), ceil_div(columns, kRun), [&](int piece, int) {
    const int first = piece * kRun, count = std::min(kRun, columns - first);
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

// The length of each row, with each column in units of its output: columns have their own steps.
Sizes row_sizes(const fv_tensor& matrix, Sizes outputs) {
  for (double& size : outputs) size = size > 0 ? 1 / size : 1;
  Sizes sizes(matrix.shape[0]);
  cpu::parallel_for(cpu::num_threads(), static_cast<int>(sizes.size()), [&](int row, int) {
    double squares[kRun] = {};
    read_row(matrix, row, [&](int first, const float* values, int count) {
      for (int j = 0; j < count; ++j) squares[j] += std::pow(values[j] * outputs[first + j], 2);
    });
    sizes[row] = std::sqrt(std::reduce(squares, squares + kRun));
  });
  return sizes;
}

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

// Collects the factors of one half of a block.
class Balancer {
 public:
  Balancer(const NamedWeights& weights, const std::string& block)
      : weights_(weights), block_(block) {}

  bool has(const std::string& name) const { return weights_.has(block_ + name); }

  const fv_tensor& matrix(const std::string& layer, int inputs, int outputs) const {
    return weights_.peek(block_ + layer + ".weight", {inputs, outputs});
  }

  // Zeros if there is none.
  Sizes vector(const std::string& name, int size) const {
    if (!has(name)) return Sizes(size);
    const std::vector<float> values = read_floats(weights_.peek(block_ + name, {size}));
    return {values.begin(), values.end()};
  }

  void scale_rows(const std::string& layer, const std::vector<double>& factors) {
    if (changes(layer + ".weight", factors)) balance[block_ + layer + ".weight"].rows = factors;
  }

  void scale_vector(const std::string& name, const std::vector<double>& factors) {
    if (changes(name, factors)) balance[block_ + name].columns = factors;
  }

  void scale_outputs(const std::string& layer, const std::vector<double>& factors) {
    scale_vector(layer + ".weight", factors);
    scale_vector(layer + ".bias", factors);
  }

  // Returns the sizes of the product's outputs, without its bias. Without a norm, nothing is known
  // of the inputs, and they count as of size 1.
  Sizes even_out_norm(const std::string& norm, const std::string& layer, int dim, int outputs) {
    const fv_tensor& weight = matrix(layer, dim, outputs);
    if (!has(norm + ".weight")) return output_sizes(weight, Sizes(dim, 1));
    const Sizes inputs = with_bias(vector(norm + ".weight", dim), vector(norm + ".bias", dim));
    const Sizes sizes = output_sizes(weight, inputs);
    const Evened evened(inputs, row_sizes(weight, sizes));
    scale_outputs(norm, evened.left);
    scale_rows(layer, evened.right);
    return sizes;
  }

  void even_out_layer_scale(const std::string& layer, const Sizes& outputs,
                            const std::string& layer_scale) {
    const int dim = static_cast<int>(outputs.size());
    Sizes scales = vector(layer_scale, dim);
    for (double& scale : scales) scale = std::abs(scale);
    const Evened evened(with_bias(outputs, vector(layer + ".bias", dim)), scales);
    scale_outputs(layer, evened.left);
    scale_vector(layer_scale, evened.right);
  }

  static Sizes with_bias(Sizes sizes, const Sizes& bias) {
    for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = std::hypot(sizes[i], bias[i]);
    return sizes;
  }

  Balance balance;

 private:
  bool changes(const std::string& name, const std::vector<double>& factors) const {
    return has(name) &&
           std::any_of(factors.begin(), factors.end(), [](double f) { return f != 1; });
  }

  const NamedWeights& weights_;
  const std::string& block_;
};

}  // namespace

void Factors::apply(const fv_tensor& weight, float* out) const {
  const int64_t width = weight.shape[weight.rank - 1];
  const int height = static_cast<int>(element_count(weight) / width);
  cpu::parallel_for(cpu::num_threads(), height, [&](int row, int) {
    const double factor = rows.empty() ? 1 : rows[row];
    read_row(weight, row, [&](int first, const float* values, int count) {
      for (int j = 0; j < count; ++j)
        out[row * width + first + j] =
            values[j] * factor * (columns.empty() ? 1 : columns[first + j]);
    });
  });
}

Balance balance_attention(const NamedWeights& weights, const std::string& block, int dim,
                          int heads) {
  check_heads(dim, heads);
  Balancer layers(weights, block);
  if (layers.has("attn.qkv.weight_scale") || layers.has("attn.proj.weight_scale")) return {};

  // Each is [q | k | v][head][channel]. Some models keep the biases of q and v apart.
  Sizes bias = layers.vector("attn.qkv.bias", 3 * dim);
  const Sizes q_bias = layers.vector("attn.q_bias", dim),
              v_bias = layers.vector("attn.v_bias", dim);
  for (int i = 0; i < dim; ++i) {
    bias[i] += q_bias[i];
    bias[2 * dim + i] += v_bias[i];
  }
  const Sizes qkv = layers.with_bias(layers.even_out_norm("norm1", "attn.qkv", dim, 3 * dim), bias);
  std::vector<double> factors(3 * dim, 1);
  for (int q = 0, size = dim / heads; q < dim; q += size)
    even_out(size, &qkv[q], &qkv[dim + q], &factors[q], &factors[dim + q]);

  const fv_tensor& projection = layers.matrix("attn.proj", dim, dim);
  const Sizes v(qkv.begin() + 2 * dim, qkv.end()), outputs = output_sizes(projection, v);
  const Evened evened(v, row_sizes(projection, outputs));
  std::copy(evened.left.begin(), evened.left.end(), factors.begin() + 2 * dim);

  layers.scale_outputs("attn.qkv", factors);
  layers.scale_vector("attn.q_bias", {factors.begin(), factors.begin() + dim});
  layers.scale_vector("attn.v_bias", evened.left);
  layers.scale_rows("attn.proj", evened.right);
  if (layers.has("gamma_1")) layers.even_out_layer_scale("attn.proj", outputs, "gamma_1");
  return layers.balance;
}

Balance balance_ffn(const NamedWeights& weights, const std::string& block, int dim) {
  Balancer layers(weights, block);
  if (layers.has("mlp.fc1.weight_scale") || layers.has("mlp.fc2.weight_scale")) return {};
  const int hidden = weights.size(block + "mlp.fc1.weight", 2, 1);
  Sizes inputs = layers.with_bias(layers.even_out_norm("norm2", "mlp.fc1", dim, hidden),
                                  layers.vector("mlp.fc1.bias", hidden));

  const fv_tensor& fc2 = layers.matrix("mlp.fc2", hidden, dim);
  std::vector<double> used(hidden, 1);
  for (int i = 0; i < hidden; ++i) {
    if (inputs[i] == 0 || is_zero_row(fc2, i)) used[i] = 0;  // either GELU of 0 is 0
  }
  layers.scale_outputs("mlp.fc1", used);
  layers.scale_rows("mlp.fc2", used);
  if (layers.has("gamma_2"))
    layers.even_out_layer_scale("mlp.fc2", output_sizes(fc2, inputs), "gamma_2");
  return layers.balance;
}

}  // namespace fused_vit
