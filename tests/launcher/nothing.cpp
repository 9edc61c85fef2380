// Something to link statically.
int main() { return 7; }
