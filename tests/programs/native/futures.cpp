#include <future>
#include <iostream>

thread_local int mine = 1;
int main() { std::cout << std::async(std::launch::async, [] { return ++mine; }).get() << mine << '\n'; }
