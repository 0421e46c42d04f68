# The fewest devices that hold the load and are forecast to meet select.min and select.max. A number pins its key.
tp: auto
pp: auto
dp: auto
