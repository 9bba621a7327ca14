from splitserve.simulation.virtual.speculation import Speculation as Speculation
