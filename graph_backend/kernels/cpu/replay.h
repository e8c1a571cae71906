// Makes the native calls on a tape, in order. For each call, the tape holds the function's number,
// the count of its words, and for each word the number of a base and what to add to that base.
extern "C" const char* replay(const Index* tape, Index length,
                              const char* (*const* functions)(const Index*), const Index* bases,
                              Index* last_function) {
  std::vector<Index> words;
  for (const Index* end = tape + length; tape < end;) {
    *last_function = *tape++;
    words.resize(*tape++);
    for (Index& word : words) word = bases[tape[0]] + tape[1], tape += 2;
    if (const char* failure = functions[*last_function](words.data())) return failure;
  }
  return nullptr;
}
