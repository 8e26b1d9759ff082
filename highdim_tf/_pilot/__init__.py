"""Analysis of an equation on pilot paths, before any model is fitted."""
