"""What can be read from the operations of an equation, without drawing from it."""
