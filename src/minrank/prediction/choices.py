"""What a prediction can be asked for. This needs no torch, so keys are checked at once."""

from typing import Literal

Family = Literal["softmax", "linear_qk", "fixed_operator"]
FamilyChoice = Literal["auto", Family]
Method = Literal["gauss_newton", "closed_form", "numerical_rank", "energy_rank", "rank_99"]
