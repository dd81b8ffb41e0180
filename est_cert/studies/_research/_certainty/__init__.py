"""The study of "Can You Trust Your Deep Neural Network?"."""
