// Decides which kernels compute a problem, and with what arguments. This follows problem.py, tiling.py and launch.py,
// and a test holds it to the same launches. It makes no call to CUDA.
#pragma once
#include <algorithm>
#include <optional>
#include <vector>

#include "settings.h"

namespace dcnv2 {

enum Dtype { kFloat32, kFloat16, kBfloat16 };
enum Unit { kFma, kMma, kWgmma, kSplit };

inline int64_t ceil_div(int64_t dividend, int64_t divisor) { return (dividend + divisor - 1) / divisor; }

struct Device {
  int major, minor, multiprocessors, shared_bytes;
  bool is_hopper() const { return major == 9 && minor == 0; }
};

struct Problem {
  static constexpr int64_t kMostShares = 16;
  static constexpr int64_t kMostPartialSumBytes = 16 << 20;

  Settings settings;
  Dtype dtype;
  int64_t n, c, h, w;                     // x
  int64_t filters, kh, kw, group_inputs;  // the weight

  int64_t oh() const { return settings.extent(0, h, kh); }
  int64_t ow() const { return settings.extent(1, w, kw); }
  int64_t pixels() const { return n * oh() * ow(); }
  int64_t taps() const { return kh * kw; }
  int64_t item_bytes() const { return dtype == kFloat32 ? 4 : 2; }
  int64_t steps() const { return taps() * ceil_div(group_inputs * item_bytes(), 128); }
  bool can_fuse() const {
    return group_inputs * item_bytes() % 16 == 0 && c / settings.deformable_groups * item_bytes() % 16 == 0;
  }
  int64_t transposed_bytes() const {
    return settings.channels_last || !can_fuse() ? 0 : ceil_div(n * c * h * w * item_bytes(), 256) * 256;
  }
  int64_t share_limit() const { return can_fuse() ? std::min(kMostShares, steps() / 4) : 0; }
  int64_t most_shares() const {
    int64_t const elements = pixels() * filters;
    if (elements % 4) return 1;
    return std::max<int64_t>(std::min(share_limit(), kMostPartialSumBytes / std::max<int64_t>(4 * elements, 1)), 1);
  }
};

inline int64_t workspace_bytes(Problem const& smallest, Problem const& largest) {
  int64_t const most = Problem::kMostPartialSumBytes;
  bool const may_split = largest.share_limit() > 1 && 8 * smallest.pixels() * smallest.filters <= most;
  int64_t const shares = std::min(largest.share_limit() * 4 * largest.pixels() * largest.filters, most);
  return largest.transposed_bytes() + (may_split ? shares : 0);
}

struct Tiling {
  int unit, slabs, pixels, across, along, stages, blocks, shares, clustered, bulk, samplers;

  int tile_filters() const { return 64 * slabs * across; }
  int tile_pixels() const { return pixels * along; }
  int threads() const { return 128 * across * along + (samplers ? 32 * (samplers + 1) : 0); }
  int cluster() const { return clustered ? shares : 1; }
  std::array<int64_t, 3> grid(Problem const& p) const {
    int const groups = p.settings.groups;
    return {ceil_div(p.pixels(), tile_pixels()), groups * ceil_div(ceil_div(p.filters, groups), tile_filters()), shares};
  }
  int64_t shared_bytes(Problem const& p) const {
    int64_t const header = ceil_div(tile_pixels() * 16 + 16 * stages, 1024) * 1024;
    int64_t const sampling_table = p.taps() * p.settings.deformable_groups * tile_pixels() * (4 * p.item_bytes() + 4);
    int const sample_tiles = (samplers ? stages : 2) * (unit == kSplit ? 2 : 1);
    int64_t const main_loop = (stages * tile_filters() + sample_tiles * tile_pixels()) * 128 + sampling_table;
    return header + std::max<int64_t>(main_loop, tile_pixels() * (tile_filters() + 4) * 4);
  }
  bool fits(Problem const& p, Device const& device) const {
    return shares <= p.most_shares() && shared_bytes(p) <= device.shared_bytes;
  }
  double estimate(Problem const& p, Device const& device) const {
    double const multiply = double(tile_filters() * tile_pixels()) / std::array{3, 16, 32, 10}[unit];
    double const step = multiply + 8 * tile_pixels() + 2 * tile_filters() + 200;
    double const block = step * (ceil_div(p.steps(), shares) + 2);
    auto const [x, y, z] = grid(p);
    double const reduction = shares > 1 ? 2000 + shares * p.pixels() * p.filters / 200.0 : 0;
    return ceil_div(x * y * z, device.multiprocessors) * block + reduction;
  }
};

struct Tuned {
  std::string key;
  Tiling tiling;
};

// library.py writes these from tiling.py and tuned.json.
extern std::vector<Tiling> const kShortlist;
extern std::vector<Tuned> const kTuned;

inline std::optional<Tiling> choose(Problem const& p, Device const& device) {
  int64_t const largest = std::max({p.pixels(), p.n * p.h * p.w, p.filters * p.taps() * p.group_inputs});
  if (!p.can_fuse() || largest >= 1 << 30 || device.major < 8) return std::nullopt;
  bool const is_true_fp32 = p.dtype == kFloat32 && !p.settings.tf32;
  int const unit = device.is_hopper() ? (is_true_fp32 ? kSplit : kWgmma) : is_true_fp32 ? kFma : kMma;

  char key[200];
  std::snprintf(key, sizeof key, "sm_%d%d%s x%d, %s%ld, %ld pixels, %ld filters, %ld steps", device.major, device.minor,
                device.is_hopper() ? "a" : "", device.multiprocessors, std::array{"fma", "mma", "wgmma", "split"}[unit],
                8 * p.item_bytes(), p.pixels(), p.filters, p.steps());
  for (Tuned const& tuned : kTuned)
    if (tuned.key == key && p.settings.groups == 1 && tuned.tiling.fits(p, device)) return tuned.tiling;

  std::optional<Tiling> best;
  for (Tiling candidate : kShortlist)
    for (candidate.shares = 1; candidate.unit == unit && candidate.shares <= p.most_shares(); ++candidate.shares) {
      candidate.clustered = device.is_hopper() && candidate.shares == 2;
      candidate.bulk = device.is_hopper();
      if (candidate.fits(p, device) && (!best || candidate.estimate(p, device) < best->estimate(p, device)))
        best = candidate;
    }
  return best;
}

// The kernels' parameter block. It must match `struct Problem` in common.cuh.
struct Arguments {
  uint64_t x, offset, mask, weight, bias, y;
  int32_t numbers[19];
  int32_t padding = 0;
};

struct Launch {
  std::string kernel;
  std::optional<Tiling> tiling;  // of the fused kernel, which takes the filters' tensor map before its `arguments`
  std::array<int64_t, 3> grid;
  int threads;
  int64_t shared_bytes;
  bool overlap;  // whether it may start before the kernel ahead of it ends
  std::vector<std::string> arguments;
};

template <typename... Values>
std::vector<std::string> bytes_of(Values const&... values) {
  return {std::string(reinterpret_cast<char const*>(&values), sizeof values)...};
}

// `pointers` are those of x, offset, mask, weight, bias and the output, with 0 for an absent input.
inline std::vector<Launch> launches(Problem const& p, Device const& device, std::array<uint64_t, 6> const& pointers,
                                    uint64_t workspace) {
  if (!p.pixels()) return {};
  Settings const& s = p.settings;
  auto const [x, offset, mask, weight, bias, y] = pointers;
  Arguments arguments = {x, offset, mask, weight, bias, y,
                         {int(p.n), int(p.c), int(p.h), int(p.w), int(p.filters), int(p.kh), int(p.kw), int(p.oh()),
                          int(p.ow()), s.strides[0], s.strides[1], s.paddings[0], s.paddings[1], s.dilations[0],
                          s.dilations[1], s.groups, s.deformable_groups, s.channels_last, s.mask}};
  std::optional<Tiling> const tiling = choose(p, device);
  if (!tiling || (x | weight | y | workspace) % 16) {
    int64_t const filter_tiles = s.groups * ceil_div(ceil_div(p.filters, s.groups), 32);
    return {{"general", {}, {ceil_div(p.pixels(), 32), filter_tiles, 1}, 256, 0, false, bytes_of(arguments)}};
  }

  std::vector<Launch> all;
  int const start_early = tiling->blocks == 1;
  if (!s.channels_last) {
    int const area = p.h * p.w;
    std::array<int64_t, 3> const grid = {p.n * ceil_div(area, 64), ceil_div(p.c * p.item_bytes(), 128), 1};
    all.push_back({"to_channels_last", {}, grid, 256, 0, false, bytes_of(x, workspace, int(p.c), area, start_early)});
    arguments.x = workspace;
  }
  uint64_t const partial_sums = workspace + p.transposed_bytes();
  all.push_back({"fused", tiling, tiling->grid(p), tiling->threads(), tiling->shared_bytes(p),
                 !s.channels_last || start_early, bytes_of(arguments, partial_sums)});
  if (tiling->shares > 1 && !tiling->clustered) {
    int const quads = p.pixels() * p.filters / 4;
    all.push_back(
        {"add_shares", {}, {ceil_div(quads, 256), 1, 1}, 256, 0, true, bytes_of(partial_sums, y, quads, tiling->shares)});
  }
  return all;
}

}  // namespace dcnv2
