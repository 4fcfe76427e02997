"""How weights are fitted: the optimisers, the head and the temperature."""
