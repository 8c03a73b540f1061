// Reads a device and a problem from each line, and prints what the DCNv2 library would launch for them.
#include <iostream>

#include "driver.h"

int main() {
  using namespace dcnv2;
  Device d;
  Problem p;
  Settings& s = p.settings;
  int dtype;
  uint64_t x;
  while (std::cin >> d.major >> d.minor >> d.multiprocessors >> d.shared_bytes >> dtype >> p.n >> p.c >> p.h >> p.w >>
         p.filters >> p.kh >> p.kw >> p.group_inputs >> s.strides[0] >> s.strides[1] >> s.paddings[0] >>
         s.paddings[1] >> s.dilations[0] >> s.dilations[1] >> s.groups >> s.deformable_groups >> s.mask >> s.bias >>
         s.channels_last >> s.tf32 >> x) {
    p.dtype = Dtype(dtype);
    std::cout << workspace_bytes(p, p);
    for (Launch const& launch : launches(p, d, {x, 32, 48, 64, 80, 96}, 1024)) {
      std::cout << ' ' << launch.kernel << ' ' << cubin_of(launch, p, d).data << ' ';
      for (int64_t const number : launch.grid) std::cout << number << ' ';
      std::cout << launch.threads << ' ' << launch.shared_bytes << ' ' << launch.overlap << ' ';
      for (std::string const& argument : launch.arguments)
        for (unsigned char const byte : argument) std::printf("%02x", byte);
    }
    std::cout << '\n';
  }
}
