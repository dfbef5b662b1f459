// Leaves text in the buffers that C++'s streams have when they do not use C's.
#include <iostream>

int main() {
  std::ios::sync_with_stdio(false);
  std::cout << "narrow\n";
  std::wcout << L"wide\n";
  std::clog << "log\n";
}
