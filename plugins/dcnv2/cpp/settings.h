// The plugin's fields, and their payload. The payload is byte for byte that of the Python plugin.
#pragma once
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <string>

namespace dcnv2 {

using Pair = std::array<int, 2>;  // height, width

inline void require(bool condition, std::string const& message) {
  if (!condition) throw std::invalid_argument(message);
}

struct Settings {
  Pair strides, paddings, dilations;
  int groups, deformable_groups;
  bool mask, bias, channels_last, tf32;

  void check() const {
    for (int axis : {0, 1}) {
      require(strides[axis] >= 1, "strides must be two numbers of 1 or more");
      require(paddings[axis] >= 0, "paddings must be two numbers of 0 or more");
      require(dilations[axis] >= 1, "dilations must be two numbers of 1 or more");
    }
    require(groups >= 1 && deformable_groups >= 1, "groups and deformable_groups must be 1 or more");
  }

  // Returns the output's height (axis 0) or width (axis 1), or 0 if the kernel does not fit.
  int64_t extent(int axis, int64_t size, int64_t kernel) const {
    int64_t const room = size + 2 * int64_t{paddings[axis]} - (kernel - 1) * dilations[axis] - 1;
    return room < 0 ? 0 : room / strides[axis] + 1;
  }
};

namespace payload {

constexpr uint32_t kVersion = 1;
constexpr size_t kHeaderBytes = 12;

inline uint32_t crc32(std::string const& bytes) {
  uint32_t crc = ~0u;
  for (unsigned char const byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
  }
  return ~crc;
}

inline std::string word(uint32_t value) { return std::string(reinterpret_cast<char const*>(&value), 4); }

inline std::string seal(Settings const& s) {
  auto const flag = [](bool value) { return value ? "true" : "false"; };
  char json[400];
  int const length = std::snprintf(
      json, sizeof json,
      R"({"bias":%s,"channels_last":%s,"deformable_groups":%d,"dilations":[%d,%d],"groups":%d,"mask":%s,)"
      R"("paddings":[%d,%d],"strides":[%d,%d],"tf32":%s})",
      flag(s.bias), flag(s.channels_last), s.deformable_groups, s.dilations[0], s.dilations[1], s.groups, flag(s.mask),
      s.paddings[0], s.paddings[1], s.strides[0], s.strides[1], flag(s.tf32));
  std::string const data = "PTRT" + word(kVersion) + word(length) + json;
  return data + word(crc32(data));
}

inline Settings unseal(std::string const& data) {
  require(data.size() >= kHeaderBytes + 4, "the payload is cut off");
  require(data.compare(0, 4, "PTRT") == 0, "the payload was not written by this plugin");
  uint32_t version, length;
  std::memcpy(&version, &data[4], 4);
  std::memcpy(&length, &data[8], 4);
  require(data.size() == kHeaderBytes + length + 4, "the payload is cut off or altered");
  std::string const sealed = data.substr(0, kHeaderBytes + length);
  require(data.substr(sealed.size()) == word(crc32(sealed)), "the payload was altered: its checksum does not match");
  require(version <= kVersion, "the payload has version " + std::to_string(version) + ", and this plugin reads up to 1");

  auto const value = [&](std::string const& name) {
    size_t const at = sealed.find('"' + name + "\":", kHeaderBytes);
    require(at != std::string::npos, "the payload has no " + name);
    return sealed.c_str() + at + name.size() + 3;
  };
  auto const pair = [&](char const* name) {
    Pair numbers;
    require(std::sscanf(value(name), "[%d,%d]", &numbers[0], &numbers[1]) == 2, "the payload has a bad pair");
    return numbers;
  };
  auto const number = [&](char const* name) { return std::stoi(value(name)); };
  auto const flag = [&](char const* name) { return *value(name) == 't' || *value(name) == '1'; };
  return {pair("strides"), pair("paddings"), pair("dilations"),     number("groups"), number("deformable_groups"),
          flag("mask"),    flag("bias"),     flag("channels_last"), flag("tf32")};
}

}  // namespace payload
}  // namespace dcnv2
