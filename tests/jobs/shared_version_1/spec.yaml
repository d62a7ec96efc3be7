inputs: {x: {columns: x, shape: [-1]}}
modules: [{name: y, type: Identity}]
