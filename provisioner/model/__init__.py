"""The frozen values that flow through the program. They import nothing of ours."""
