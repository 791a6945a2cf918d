// Marks an extension that setuptools builds with what it was built from, so that load() can tell whether it still fits.
#define OPFORGE_QUOTE(word) #word
#define OPFORGE_QUOTE_VALUE(word) OPFORGE_QUOTE(word)
__attribute__((used)) static const char opforge_mark[] = OPFORGE_QUOTE_VALUE(OPFORGE_STAMP);
