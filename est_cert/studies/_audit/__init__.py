"""Can this model's confidence be trusted?"""
