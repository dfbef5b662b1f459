// Prints through a standard stream, with no constructor of its own having run.
#include <iostream>

int main() { std::cout << "hello\n"; }
