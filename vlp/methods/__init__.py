"""One file for each family of models. A family is a class; a paper is a recipe."""
