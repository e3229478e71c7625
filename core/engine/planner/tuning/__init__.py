"""`engine tune`: the search for a card's best settings, and the table that keeps them."""
