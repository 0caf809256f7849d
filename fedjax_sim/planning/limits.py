"""Whether a run's cohorts fit a limit on each client's turns. The run enforces the limit in any case."""

import math

from fedjax_sim.core.errors import Doubt, InputError
from fedjax_sim.core.problem import Population
from fedjax_sim.experiment import Experiment
from fedjax_sim.features.limited import MAX_CLIENTS


def require_room(e: Experiment, population: Population, cohort: float) -> tuple[str, ...]:
    """Raises `InputError` if no schedule could fill all rounds within the limit. Else gives notes on it."""
    if e.privacy is None or e.privacy.limit is None:
        return ()
    (turns, separation), name, law = e.privacy.limit, type(e.privacy).__name__, e.participation.known_law
    clients, who = population.num_holders(), str(e.participation)
    if law != "uniform":
        cohort *= clients / population.num_clients
    if deployment := e.privacy.deployment:
        (clients, cohort), who = deployment, "the deployment"
    elif population.num_clients > MAX_CLIENTS:
        raise InputError(
            f"{name} counts the turns of each client, of which there may be {MAX_CLIENTS:,}; use fewer, and "
            "let them stand for more with population and noise_cohort_size."
        )
    room, together = math.floor(clients / cohort * (1 + 1e-9)), min(separation, e.rounds)
    asks = f"{who} asks for {cohort:,.6g} of the {clients:,} clients with data in each round"
    if not room:
        raise InputError(f"Under {name}, {asks}; draw at most {clients:,}.")
    if e.rounds > (most := math.floor(clients * turns / cohort * (1 + 1e-9))):
        raise InputError(
            f"{name}'s max_turns is {turns:,}, and {asks}, so they run out after {most:,} of the "
            f"{e.rounds:,} rounds; use fewer rounds or a smaller cohort, or in a new run raise max_turns to "
            f"{math.ceil(e.rounds * cohort / clients * (1 - 1e-9)):,}."
        )
    if together > room:
        raise InputError(
            f"{name}'s min_separation is {separation:,}, and {asks}, so some would have to return after "
            f"{room:,} round(s); use a smaller cohort, or in a new run lower min_separation to {room:,}."
        )
    most_turns = min(turns, -(-e.rounds // separation))
    limit = "at most one round"
    if most_turns > 1:
        limit = f"at most {most_turns:,} rounds" + f", at least {separation:,} apart" * (separation > 1)
    if deployment:
        return (f"Each of the deployment's clients reports in {limit}. This run's are held to no limit.",)
    note = f"Each client reports in {limit}."
    # The most clients that can be resting, or have had all their turns, when the last round begins.
    barred = cohort * (e.rounds - 1)
    barred = min(barred, cohort * (separation - 1) + (barred // turns if turns < e.rounds else 0))
    shrinks = "A short cohort's sum gets the same noise and denominator; fs.timeline shows who reported."
    if law == "poisson" and barred > 0:
        cause = "Poisson loses the draws that the limit bars, so its cohorts shrink, as Uniform's do not."
        return note, Doubt(f"{cause} {shrinks}")
    if law == "uniform" and barred > clients - cohort and cohort < clients:
        return note, f"Too few clients may have turns left to fill the last rounds. {shrinks}"
    return (note,)
