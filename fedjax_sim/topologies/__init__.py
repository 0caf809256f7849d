"""Who hears whom when there is no server. Time and memory follow the number of edges."""

from fedjax_sim.topologies.graphs import Complete, Exponential, Graph, RandomRegular, Ring, Topology, Torus

__all__ = ["Complete", "Exponential", "Graph", "RandomRegular", "Ring", "Topology", "Torus"]
