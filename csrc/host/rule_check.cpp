// Runs a rule written in C++ on one element, to find the slips that compilers let through.
// It is built without optimization, so a field that prepare() never sets holds whatever lay on the stack.
typedef OPFORGE_RULE<CheckedForm> CheckedRule;

struct Outcome {
    float param, state[MAX_SLOTS], first, second;
};

__attribute__((noinline)) static void fill_stack(float value) {
    volatile float words[8192];
    for (int at = 0; at < 8192; ++at) words[at] = value;
}

__attribute__((noinline)) static void run_rule(float in_unnamed_slots, Outcome* outcome) {
    struct {
        Wide numbers[opforge::NUMBER_COUNT];
    } in;
    for (int at = 0; at < opforge::NUMBER_COUNT; ++at) in.numbers[at] = 1 / (3.14159 + at);
    CheckedRule rule = CheckedRule::prepare(Hyper{OPFORGE_HYPER_VALUES}, 0.7193, 3);
    Element<Floats> e = {};
    e.param += 0.83f, e.grad -= 0.61f, e.row_mean_square += 0.47f;
    for (int slot = 0; slot < MAX_SLOTS; ++slot) e.state[slot] += slot < opforge::SLOT_COUNT ? 0.29f : in_unnamed_slots;
#if OPFORGE_NEEDS_NORMS
    e = CheckedRule::advance(rule, e);
    const Pair<Floats> measured = CheckedRule::measure(rule, e);
    outcome->first = measured.first[0], outcome->second = measured.second[0];
    rule = CheckedRule::adapt(rule, 1.3, 1.7);
#endif
    e = CheckedRule::update(rule, e);
    outcome->param = e.param[0];
    for (int slot = 0; slot < MAX_SLOTS; ++slot) outcome->state[slot] = e.state[slot][0];
}

// Runs it with the stack and the unnamed slots full of the given values, and writes an Outcome.
extern "C" void run_with(float on_stack, float in_unnamed_slots, Outcome* outcome) {
    fill_stack(on_stack);
    run_rule(in_unnamed_slots, outcome);
}
