"""The five views, and the screens that open from them."""
