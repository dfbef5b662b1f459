// What this process takes of the machine.
#pragma once

#include <algorithm>
#include <fstream>
#include <iterator>
#include <string>

// PSS without the program's and the libraries' own files.
inline double private_and_shared_memory() {
  std::ifstream rollup("/proc/self/smaps_rollup");
  double total = 0, kib;
  for (std::string word; rollup >> word;)
    if ((word == "Pss_Anon:" || word == "Pss_Shmem:") && rollup >> kib)
      total += kib * 1024;
  return total;
}

inline double mappings() {
  std::ifstream maps("/proc/self/maps");
  return std::count(std::istreambuf_iterator<char>(maps), {}, '\n');
}
