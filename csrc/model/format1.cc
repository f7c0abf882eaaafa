#include "model/format1.h"

#include <algorithm>

#include "model/fields.h"
#include "model/program.h"

namespace fused_vit {
namespace {

// Each method gives fields of a line, starting with a space. What the result gets wrong, such as a
// weight of another shape, is refused when the program is read.
class Translator {
 public:
  Translator(const std::string& description, const std::vector<fv_tensor>& weights)
      : fields_(description), weights_(weights) {}

  std::string translate(const std::vector<int>& readout) {
    fields_.take_format(1);
    const std::string names = text("weights"), op = text("op");
    names_ = split(names, ',');
    if (names_.size() != weights_.size())
      refuse("The model names ", names_.size(), " weights, but got ", weights_.size(), ".");
    program_ = join("format=", kFormat, " precision=", text("precision"), " weights=", names);
    epsilon_ = text("epsilon");

    if (op == "encoder") {
      add_encoder(readout);
    } else if (op == "layer_norm") {
      add("norm", norm("", "norm", size("norm.weight", 0), epsilon_));
    } else if (op == "qkv_attention") {
      add("attention", attention("", size("attn.qkv.weight", 0)) + copy("heads") + copy("scale") +
                           copy("residual"));
    } else if (op == "ffn") {
      add("ffn", ffn("", size("mlp.fc1.weight", 0)) + copy("activation") + copy("residual"));
    } else {
      refuse("There is no op '", op, "'.");
    }
    add("output", " name=output");
    fields_.check_all_taken();
    return program_;
  }

 private:
  void add_encoder(const std::vector<int>& readout) {
    if (readout.size() != 3) refuse("readout must hold 3 numbers.");
    const int64_t first = readout[0], count = readout[1];
    const int64_t dim = size("patch_embed.proj.weight", 0);
    add("embed", embed(dim));
    const auto pre_epsilon = fields_.take<std::string>("pre_epsilon", epsilon_);
    if (has("ln_pre.weight")) add("norm", norm("", "ln_pre", dim, pre_epsilon));

    const std::string attention_options = copy("heads") + copy("scale") + " residual=1";
    const std::string ffn_options = copy("activation") + " residual=1";
    for (int index = 0, is_last = false; !is_last; ++index) {
      const std::string block = join("blocks.", index, ".");
      is_last = !has(join("blocks.", index + 1, ".attn.qkv.weight"));
      add("attention", attention(block, dim) + attention_options +
                           (is_last && count != 0 ? keep(0, first + count) : ""));
      add("ffn", ffn(block, dim) + ffn_options);
    }

    std::string read = keep(first, count);
    if (has("norm.weight")) {
      add("norm", norm("", "norm", dim, epsilon_) + read);
      read.clear();
    }
    const bool is_vector = readout[2] != 0 || count == 1;
    if (is_vector || !read.empty()) add("pool", join(" mean=", is_vector, read));
  }

  std::string embed(int64_t dim) {
    const std::string kernel = "patch_embed.proj.weight";
    std::string prefix;
    for (const char* name : {"cls_token", "dist_token"}) {
      if (has(name)) prefix += join(prefix.empty() ? " prefix=" : ",", index_of(name));
    }
    const std::string image_size = fields_.has("height") ? copy("height") + copy("width") : "";
    return join(" dim=", dim, " channels=", size(kernel, 1), " patch_size=", size(kernel, 2),
                image_size, weight("weight", kernel), weight("bias", "patch_embed.proj.bias"),
                prefix);
  }

  std::string attention(const std::string& block, int64_t dim) const {
    return join(" dim=", dim, norm("norm.", block + "norm1", dim, epsilon_),
                linear("qkv.", block + "attn.qkv", dim, 3 * dim),
                linear("projection.", block + "attn.proj", dim, dim),
                weight("projection.layer_scale", block + "gamma_1"),
                weight("q_bias", block + "attn.q_bias"), weight("v_bias", block + "attn.v_bias"),
                position_bias("position_bias.", block + "attn"),
                position_bias("shared_position_bias.", "rel_pos_bias"));
  }

  std::string ffn(const std::string& block, int64_t dim) const {
    const int64_t hidden = size(block + "mlp.fc1.weight", 1);
    return join(" dim=", dim, " hidden=", hidden, norm("norm.", block + "norm2", dim, epsilon_),
                linear("fc1.", block + "mlp.fc1", dim, hidden),
                linear("fc2.", block + "mlp.fc2", hidden, dim),
                weight("fc2.layer_scale", block + "gamma_2"));
  }

  std::string norm(const std::string& part, const std::string& name, int64_t dim,
                   const std::string& epsilon) const {
    if (!has(name + ".weight")) return "";
    return join(" ", part, "dim=", dim, " ", part, "epsilon=", epsilon,
                weight(part + "weight", name + ".weight"), weight(part + "bias", name + ".bias"));
  }

  std::string linear(const std::string& part, const std::string& name, int64_t inputs,
                     int64_t outputs) const {
    return join(" ", part, "inputs=", inputs, " ", part, "outputs=", outputs,
                weight(part + "weight", name + ".weight"), weight(part + "bias", name + ".bias"),
                weight(part + "code_scales", name + ".weight_scale"));
  }

  std::string position_bias(const std::string& part, const std::string& owner) const {
    const std::string table = owner + ".relative_position_bias_table";
    const std::string index = owner + ".relative_position_index";
    if (!has(table)) return "";
    return join(" ", part, "tokens=", size(index, 0), " ", part, "distances=", size(table, 0),
                weight(part + "table", table), weight(part + "index", index));
  }

  static std::string keep(int64_t first, int64_t count) {
    return first == 0 && count == 0 ? "" : join(" keep=", first, ",", count);
  }

  // Nothing if there is no such weight.
  std::string weight(const std::string& key, const std::string& name) const {
    return has(name) ? join(" ", key, "=", index_of(name)) : "";
  }

  size_t index_of(const std::string& name) const {
    return std::find(names_.begin(), names_.end(), name) - names_.begin();
  }
  bool has(const std::string& name) const { return index_of(name) < names_.size(); }

  int64_t size(const std::string& name, int axis) const {
    if (!has(name)) refuse("The weight ", name, " is missing.");
    const fv_tensor& tensor = weights_[index_of(name)];
    if (tensor.rank <= axis) refuse(name, " has too few dimensions.");
    return tensor.shape[axis];
  }

  std::string text(const std::string& key) { return fields_.take<std::string>(key); }
  std::string copy(const std::string& key) { return " " + key + "=" + text(key); }
  void add(const std::string& kind, const std::string& fields) {
    program_ += "\nlayer=" + kind + fields;
  }

  Fields fields_;
  const std::vector<fv_tensor>& weights_;
  std::vector<std::string> names_;
  std::string epsilon_, program_;
};

}  // namespace

std::string translate_format_1(const std::string& description, const std::vector<int>& readout,
                               const std::vector<fv_tensor>& weights) {
  return Translator(description, weights).translate(readout);
}

}  // namespace fused_vit
