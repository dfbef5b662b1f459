// A library. Its arguments fill integer and vector registers, which a lazy stub must preserve.
int square(int n) { return n * n; }

double blend(int a, double x, int b, double y) { return a * x + b * y; }
