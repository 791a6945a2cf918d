"""Which tests a run leaves out, so that CI keeps within its time on two cores. A real GPU's tests always run."""

import re

import torch

from support.backends import CUDA_STAND_IN

# Files and tests that would be slow on the CUDA stand-in, and reach no CUDA code that the others miss.
NOT_ON_THE_CUDA_STAND_IN = {
    "test_bad_input.py",
    "test_calls_grow_no_faster_than_the_tensors",
    "test_checkpoints.py",
    "test_compact_checkpoints.py",
    "test_a_compiled_training_step_equals_eager_and_compiles_once",
    "test_ten_thousand_steps_in_flat_memory",
    "test_tensors_larger_than_a_fallback_batch",
    "test_thousands_of_compact_tensors_in_backward",
    "test_twenty_thousand_tensors",
}
# What these check is decided before a driver is reached, and each variant costs a stand-in a build.
ON_STAND_INS_ONLY_IF_THOROUGH = {
    "test_a_program_follows_its_formula",
    "test_a_random_sequence",
    "test_another_default_device_and_dtype_change_nothing",
    "test_every_rule_and_format",
    "test_follows_torch",
    "test_format_2_opens_whole_and_takes_the_same_next_step",
    "test_it_is_copied_and_resumes_bit_for_bit",
    "test_peer_checkpoints.py",
    "test_steps_and_checkpoints_in_both_directions",
}
# Patterns for the start of a test's name, with its parameters.
ONLY_IF_THOROUGH = (
    # More pairings of a rule, an option and a backend, each of which other tests have.
    r"test_a_random_rule_matches_float64\[.*metal_stand_in",
    r"test_an_interrupted_step_happens_whole_or_not_at_all\[(foreach|metal_stand_in)-.*lamb",
    r"test_body_and_tail_at_every_small_size_and_chunk_edge\[metal_stand_in-(?!.*(adamw|lamb))",
    r"test_dtypes_can_differ\[metal_stand_in",
    r"test_every_rule_has_the_shared_options\[\w+_stand_in-(?!.*(adamw|lamb))",
    r"test_groups_with_mixed_dtypes_and_gradients_that_come_and_go\[\w+_stand_in-(?!adamw|lamb)",
    r"test_it_averages_what_was_stored_and_changes_nothing_else\[metal_stand_in",
    r"test_moments_decay_by_less_than_a_code_a_step\[foreach",
    r"test_stepping_in_backward_with_offload_gives_the_same_bits\[.*foreach(?<!gpu_foreach)",
    r"test_ten_thousand_steps_in_flat_memory\[cpu-compact",
    # GCC still builds every level, and every compiler builds AVX2.
    r"test_every_level_and_compiler\[(baseline-(clang|zig)|avx512-clang)",
    # Metal 3.0 lacks only bfloat, and Adam has every format.
    r"test_every_variant_is_valid_and_has_the_kernels_that_the_host_calls\[300-(?!fused_adam\])",
    # More wheels and torch extensions, beside those of test_installing.py and test_extensions.py.
    r"test_a_new_project_passes_its_own_tests\[extension",
    r"test_a_rules_wheel_runs_without_a_compiler",
    r"test_its_wheel_runs_without_a_compiler\[cpu",
    r"test_pybind11_modules_that_share_a_name_stay_apart",
    # Longer examples and benchmarks. The manual's code, the demo and the other examples always run.
    r"test_lars_learns_the_digits",
    r"test_muon_gets_further_than_adamw_in_as_many_steps",
    r"test_the_example_fine_tunes_distilgpt2",
    r"test_the_offloaded_example_learns_a_text_and_saves_the_model",
    r"test_the_training_benchmark_compares_equal_work",
)


def is_left_out(item, config):
    if item.path.parent.name == "windows":
        return not config.getoption("wine")
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = {item.path.name, item.originalname}
    if any(value is CUDA_STAND_IN for value in parameters) and names & NOT_ON_THE_CUDA_STAND_IN:
        return True
    if config.getoption("thorough"):
        return False
    is_lean, on_any_stand_in = (
        any(getattr(each, name, 0) is True for each in parameters) for name in ("lean", "is_stand_in")
    )
    dtypes = {value for value in parameters if isinstance(value, torch.dtype)}
    is_extra = (is_lean and dtypes - {torch.float32}) or names & ON_STAND_INS_ONLY_IF_THOROUGH
    return bool(on_any_stand_in and is_extra) or any(re.match(each, item.name) for each in ONLY_IF_THOROUGH)
