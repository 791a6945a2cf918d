"""What stepping in backward tells the user when it refuses something, or cannot give it the usual effect."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from ..state.parameter import Parameter

_NAMED_IN_MESSAGES = 3

FOR_SEVERAL_PASSES = (
    "To add up several backward passes, run all but the last inside `with optimizer.accumulating():`, or use "
    "Accelerate's accumulate(). If checkpointed segments share this weight, use use_reentrant=False, and let none read "
    "it without a gradient. If this optimizer is no longer wanted, delete it and its scheduler."
)
FOR_LATE_READS = (
    "An earlier layer has saved it for its backward as `weight.data`, or as another tensor on its memory. Give that "
    "layer a copy, such as `weight.detach().clone()`."
)
TAKEN_OVER = (
    "a newer optimizer with step_in_backward has taken over some of this one's parameters, and uses up "
    "their gradients. Give each parameter to one such optimizer, or delete the newer one."
)
EDITED_GRADIENTS = (
    "gradients were changed between backward() and step(), as clip_grad_norm_ does. But step_in_backward "
    "had taken most of them by then, so those were not changed. To clip, pass max_grad_norm and "
    "clipping='running' to the optimizer. Make other changes in Tensor.register_hook()."
)
CHANGED_OPTION = (
    "an option such as lr was changed between backward() and step(). With step_in_backward a step has the "
    "values that its backward began with, so the change comes a step late. Make it before backward()."
)
NOTHING_TO_ZERO = (
    "step_in_backward frees gradients, so there are none to fill with zeros, and a parameter that gets no "
    "new one is not updated. Use zero_grad(set_to_none=True), which has that effect in any optimizer."
)


def names(parameters: Iterable[Parameter], tensors: Sequence[Tensor]) -> str:
    """Names the first few of the tensors, by their places among an optimizer's `parameters`."""
    wanted = {id(tensor) for tensor in tensors[:_NAMED_IN_MESSAGES]}
    labels = [each.label for each in parameters if id(each.tensor) in wanted]
    return ", ".join(labels) + (f" and {len(tensors) - len(labels)} more" if len(tensors) > len(labels) else "")


def too_late(name: str, event: str, was_updated: bool, remedy: str) -> str:
    deed = "updated it" if was_updated else "taken its gradient"
    return (
        f"{name} {event}, but step_in_backward has {deed} since the last step(). {remedy} "
        "Call step() or zero_grad() to go on."
    )


def used_early(name: str) -> str:
    return (
        f"{name} or its gradient was used between backward() and step(). But "
        "step_in_backward had taken its gradient by then, and may have updated it, so an edit of either has "
        "not had its usual effect. Work on gradients in Tensor.register_hook(), and on weights after step()."
    )


def partly_updated(cause: str, parameters: Iterable[Parameter], updated: Sequence[Tensor], count: int) -> str:
    return (
        f"{cause}. With step_in_backward, {len(updated)} of {count} parameters had been "
        f"updated already, and stay so: {names(parameters, updated)}. Each parameter's "
        "state['step'] counts its updates. A backward inside optimizer.accumulating() updates nothing."
    )
